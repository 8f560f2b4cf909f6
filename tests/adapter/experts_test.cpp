// The answers of each layout are compared with PEFT's in tests/peft. Here are its sizes and its faults.

#include "runtime/adapter/blend.h"
#include "tests/adapter/edited_adapter.h"
#include "tests/support/files.h"
#include "tests/support/sites.h"

namespace troupe::test {
namespace {

using Catch::Contains;

const std::string kExperts = "model.layers.0.block_sparse_moe.experts";

std::string refusal_to_check(const EditedAdapter& adapter) {
  return refusal_of([&] { adapter.check(); });
}

int site_of(const EditedAdapter& adapter, const char* name) {
  return site_at(adapter.model, kExperts + name);
}

TEST_CASE("what experts share lies in a pack once") {
  const EditedAdapter fused("granitemoe", "fused");
  const std::vector<kernels::SiteChange> of_fused = fused.pack().directory.sites;
  CHECK(of_fused[site_of(fused, ".gate_proj")].down == of_fused[site_of(fused, ".up_proj")].down);

  const EditedAdapter shared("granitemoe", "shared");
  const std::vector<kernels::SiteChange> of_shared = shared.pack().directory.sites;
  CHECK(of_shared[site_of(shared, ".gate_proj")].down_step == 0);
  CHECK(of_shared[site_of(shared, ".gate_proj")].up_step > 0);
  CHECK(of_shared[site_of(shared, ".down_proj")].up_step == 0);

  const EditedAdapter apart("granitemoe", "one_by_one");
  CHECK(shared.pack().tiles.size() < apart.pack().tiles.size() * 0.6);
  for (const EditedAdapter* adapter : {&fused, &shared, &apart})
    CHECK(adapter->check().pack_bytes == adapter->pack().tiles.size());
}

TEST_CASE("a config that names the experts' old modules gets the rank that PEFT would double") {
  EditedAdapter adapter("qwen3_moe", "all_linear");
  adapter.config.update({{"target_modules", "all-linear"},
                         {"target_parameters", nullptr},
                         {"rank_pattern", nullptr},
                         {"alpha_pattern", nullptr}});
  CHECK(adapter.packs_as_before());
}

TEST_CASE("Granite's router may have the name that transformers 4 gave it") {
  EditedAdapter adapter("granitemoe", "fused");
  adapter.respell("router.lora", "router.layer.lora");
  adapter.config["target_modules"].push_back("layer");
  adapter.config["target_parameters"] = {"experts.gate_up_proj", "experts.down_proj"};
  adapter.config["rank_pattern"]["layer"] = 3;
  CHECK(adapter.packs_as_before());
}

TEST_CASE("a few experts' tensors can't swell into a huge pack") {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "qwen3_next", "hidden_size": 2048, "num_hidden_layers": 48,
                                  "num_attention_heads": 16, "vocab_size": 1000})");
  EditedAdapter adapter("granitemoe", "one_by_one");
  adapter.model = read_architecture(folder.path());
  adapter.config["target_modules"] = {"experts.0.up_proj"};
  adapter.tensors.clear();
  for (int layer = 0; layer < 48; ++layer) {
    adapter.fill(fmt::format("model.layers.{}.mlp.experts.0.up_proj.lora_A.weight", layer), {3, 2048});
    adapter.fill(fmt::format("model.layers.{}.mlp.experts.0.up_proj.lora_B.weight", layer), {512, 3});
  }
  CHECK_THAT(refusal_to_check(adapter), Contains("leaves out experts") && Contains("512 MiB"));
}

TEST_CASE("an adapter on experts that doesn't add up is refused by name") {
  EditedAdapter fused("granitemoe", "fused");
  EditedAdapter apart("granitemoe", "one_by_one");
  SECTION("a half is missing") {
    fused.drop(kExperts + ".lora_B");
    CHECK_THAT(refusal_to_check(fused), Contains("experts.lora_A.weight has no lora_B"));
  }
  SECTION("a parameter is missing") {
    fused.drop(kExperts + ".lora_");
    CHECK_THAT(refusal_to_check(fused), Contains("target_parameters includes " + kExperts + ".down_proj"));
  }
  SECTION("the config leaves a parameter out") {
    fused.config["target_parameters"] = {"experts.down_proj", "router.weight"};
    CHECK_THAT(refusal_to_check(fused), Contains("base_layer.lora_A") && Contains("PEFT would ignore it"));
  }
  SECTION("another number of experts") {
    fused.fill(kExperts + ".lora_A.weight", {12, 64});
    CHECK_THAT(refusal_to_check(fused), Contains("call for [10, 64]"));
    apart.fill(kExperts + ".5.up_proj.lora_A.weight", {3, 128});
    apart.fill(kExperts + ".5.up_proj.lora_B.weight", {64, 3});
    CHECK_THAT(refusal_to_check(apart), Contains("5.up_proj.lora_A") && Contains("5 experts"));
  }
  SECTION("an expert is missing") {
    apart.drop(kExperts + ".3.up_proj");
    CHECK_THAT(refusal_to_check(apart), Contains("target_modules includes " + kExperts + ".3.up_proj"));
    apart.config["exclude_modules"] = {kExperts + ".3.up_proj"};
    CHECK_NOTHROW(apart.pack());
  }
  SECTION("one expert has another alpha") {
    apart.config["alpha_pattern"] = {{"experts.2.down_proj", 1}};
    CHECK_THAT(refusal_to_check(apart), Contains("2.down_proj") && Contains("one rank and alpha"));
  }
  SECTION("two layouts at once") {
    apart.fill(kExperts + ".w2.lora_A.weight", {5, 3, 64});
    apart.fill(kExperts + ".w2.lora_B.weight", {1, 128, 3});
    CHECK_THAT(refusal_to_check(apart), Contains("two updates to the same weights"));
  }
  SECTION("NaN") {
    apart.fill(kExperts + ".4.down_proj.lora_B.weight", {128, 3}, NAN);
    CHECK_THAT(refusal_to_check(apart), Contains("4.down_proj.lora_B") && Contains("NaN"));
  }
  SECTION("DoRA") {
    apart.fill(kExperts + ".0.up_proj.lora_magnitude_vector", {64});
    CHECK_THAT(refusal_to_check(apart), Contains("lora_magnitude_vector can't be served"));
  }
  SECTION("a rank past the limit") {
    fused.config["rank_pattern"]["gate_up_proj"] = 513;
    CHECK_THAT(refusal_to_check(fused), Contains("rank 513") && Contains("512"));
  }
  SECTION("in a blend") {
    const std::vector<BlendPart> parts = {{fused.content(), 1}};
    CHECK_THAT(refusal_of([&] { blend_adapters(parts, {}, fused.model); }), Contains("can't be blended"));
  }
}

}  // namespace
}  // namespace troupe::test
