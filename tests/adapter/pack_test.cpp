// Packs and blends.

#include <cmath>
#include <cstring>

#include "edited_adapter.h"
#include "runtime/adapter/changes.h"
#include "runtime/adapter/dora.h"
#include "runtime/adapter/shard_pack.h"
#include "tests/support/sites.h"

namespace troupe::test {
namespace {

using Catch::Contains;

Pack open_copy(const std::string& bytes, const Architecture& model) {
  const kernels::HostBytes storage = allocate_plain(bytes.size());
  std::memcpy(storage.get(), bytes.data(), bytes.size());
  return open_pack(storage, bytes.size(), model);
}

TEST_CASE("a summary's size is the pack's, or a bound on it") {
  const std::string model = GENERATE("llama", "qwen2", "qwen3", "gpt2");
  for (const auto& [name, expected] : read_answers(model)) {
    if (name == kBase) continue;
    CAPTURE(model, name);
    const EditedAdapter adapter(model, name);
    const AdapterSummary summary = adapter.check();
    const Pack pack = adapter.pack();
    CHECK(summary.vocab == expected.vocab);
    CHECK(pack.directory.vocab == expected.vocab);
    CHECK(
        (summary.exact ? pack.tiles.size() == summary.pack_bytes : pack.tiles.size() <= summary.pack_bytes));
    CHECK(summary.load_bytes >= summary.content_bytes + pack.bytes.size());
    CHECK(summary.warnings.empty());
  }
}

TEST_CASE("an adapter's matrices lie as the kernels' own writer lays them") {
  const EditedAdapter adapter("llama", "r5");
  const AdapterContent content = adapter.content();
  kernels::PackWriter writer(adapter.model.modules.size(), adapter.model.shape.vocab);
  for (const auto& [site, change] : resolve_changes(content, adapter.model).sites) {
    writer.set_low_rank(site, change.rank, change.scale, change.down->second.floats(),
                        change.up->second.floats());
  }
  CHECK((bytes_of(adapter.pack()) == bytes_of(seal_pack(writer, {}, allocate_plain))));
}

TEST_CASE("a table costs only the rows that differ from the base's") {
  const auto [model, name, rows] =
      GENERATE(table<std::string, std::string, uint32_t>({{"llama", "few_rows", 4},
                                                          {"llama", "grown_lora", 3},
                                                          {"qwen3", "tokens", 3},
                                                          {"qwen3", "saved_tied", 400}}));
  CAPTURE(model, name);
  const EditedAdapter adapter(model, name);
  const Pack pack = adapter.pack();
  const kernels::SiteChange& embedding = pack.directory.sites[adapter.model.embedding];
  const kernels::SiteChange& head = pack.directory.sites[adapter.model.head];
  CHECK(embedding.row_count == rows);
  CHECK(head.row_count == rows);
  CHECK((embedding.rows == head.rows) == adapter.model.tied_head);
}

TEST_CASE("saved copies of the base's table, norm and bias cost nothing") {
  EditedAdapter adapter("qwen2", "r1");
  const auto module = [&](const char* path) { return adapter.model.modules[site_at(adapter.model, path)]; };
  std::vector<kernels::Bf16> table(400 * 128);
  adapter.weights->read_rows(module("lm_head"), 0, table);
  std::vector<float> values(table.size());
  std::ranges::transform(table, values.begin(), kernels::to_float);
  adapter.put("lm_head.weight", {400, 128}, values);
  adapter.put("model.norm.weight", {128}, adapter.weights->read_norm(module("model.norm")));
  adapter.put("model.layers.0.self_attn.v_proj.base_layer.bias", {64},
              adapter.weights->read_bias(module("model.layers.0.self_attn.v_proj")));
  CHECK(adapter.packs_as_before());
}

TEST_CASE("a pack's bytes open as the same pack, unless damaged or for another model") {
  const EditedAdapter adapter("llama", "alora");
  const Pack pack = adapter.pack();
  std::string bytes = bytes_of(pack);
  const Pack opened = open_copy(bytes, adapter.model);
  CHECK(std::ranges::equal(opened.tiles, pack.tiles));
  CHECK(opened.invocation == adapter.config["alora_invocation_tokens"].get<std::vector<TokenId>>());

  const auto refusal = [&](const std::string& received, const char* model = "llama") {
    return refusal_of([&] { open_copy(received, read_architecture(model_folder(model))); });
  };
  CHECK_THAT(refusal(bytes, "gpt2"), Contains("another model"));
  CHECK_THAT(refusal(bytes, "qwen2"), Contains("doesn't fit"));
  CHECK_THAT(refusal(bytes.substr(0, 100)), Contains("cut short"));
  CHECK_THAT(refusal(bytes.substr(0, 1024)), Contains("checksum"));
  bytes.back() ^= 1;
  CHECK_THAT(refusal(bytes), Contains("checksum"));
}

TEST_CASE("a pack that points outside itself is refused despite its checksum") {
  const Architecture model = read_architecture(model_folder("llama"));
  kernels::PackWriter writer(model.modules.size(), model.shape.vocab);
  writer.set_low_rank(model.head, 1, 1, std::vector<float>(64), std::vector<float>(384));
  const auto open = [&] { open_copy(bytes_of(seal_pack(writer, {}, allocate_plain)), model); };
  CHECK_NOTHROW(open());
  kernels::SiteChange& head = writer.site(model.head);
  SECTION("rank") { head.rank = 16; }
  SECTION("gain") { head.gain = 0xFFFFFFFF; }
  SECTION("row id") {
    head.row_count = 1;
    head.row_ids = writer.add_ids(std::vector<int32_t>{384});
    head.rows = writer.add_rows(std::vector<kernels::Bf16>(64), 64);
  }
  CHECK_THAT(refusal_of(open), Contains("lm_head"));
}

TEST_CASE("a pack that steps from expert to expert with no update is refused") {
  const Architecture model = read_architecture(model_folder("gpt_oss"));
  const auto experts = std::ranges::find_if(model.modules, [](const Module& one) { return one.experts > 0; });
  REQUIRE(experts != model.modules.end());
  kernels::PackWriter writer(model.modules.size(), model.shape.vocab);
  const auto open = [&] { open_copy(bytes_of(seal_pack(writer, {}, allocate_plain)), model); };
  CHECK_NOTHROW(open());
  kernels::SiteChange& entry = writer.site(static_cast<int>(experts - model.modules.begin()));
  SECTION("down") { entry.down_step = 1000; }
  SECTION("up") { entry.up_step = 1000; }
  CHECK_THAT(refusal_of(open), Contains(experts->path));
}

TEST_CASE("tables with equal rows keep their own widths on a shard") {
  EditedAdapter adapter("gpt2", "r8");
  adapter.config["trainable_token_indices"] = {{"wte", {5}}, {"wpe", {5}}};
  const int width = adapter.model.shape.hidden;
  for (const std::string table : {"wte", "wpe"})
    adapter.fill("transformer." + table + ".token_adapter.trainable_tokens_delta", {1, width});
  const Pack part =
      shard_pack(adapter.pack(), adapter.model, shard_model(adapter.model, {1, 2}), allocate_plain);

  const size_t rows = part.directory.sites[adapter.model.positions.value_or(0)].rows;
  const size_t last =
      rows * kernels::kTileBytes + kernels::down_index(0, width - 1, width) * sizeof(kernels::Bf16);
  kernels::Bf16 value{};
  REQUIRE(last < part.tiles.size());
  std::memcpy(&value, &part.tiles[last], sizeof value);
  CHECK(to_float(value) == 1);
}

TEST_CASE("DoRA's norms are right for a matrix large enough to be shared among threads") {
  constexpr int kRows = 1001, kColumns = 512, kRank = 33;
  const auto read = [](int first_row, std::span<kernels::Bf16> out) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = kernels::to_bf16((first_row + i / kColumns) % 7);
  };
  const std::vector<float> left(kRows * kRank, 1), right(kRank * kColumns, 0.5);
  const UpdatedMatrix matrix{kRows, kColumns, read, kRank, 2, left, right};  // row i is all i % 7 + 33
  const std::vector<float> gains = dora_gains(matrix, std::vector<float>(kRows, 3), false);
  double column = 0;
  for (int row = 0; row < kRows; ++row) {
    const double value = row % 7 + kRank;
    REQUIRE(gains[row] == Approx(3 / (value * std::sqrt(kColumns))));
    column += value * value;
  }
  CHECK(dora_gains(matrix, std::vector<float>(kColumns, 3), true).back() == Approx(3 / std::sqrt(column)));
}

TEST_CASE("a blend's tensors are those of PEFT's add_weighted_adapter") {
  const std::string name =
      GENERATE("blend_linear", "blend_ties", "blend_ties_frequency", "blend_dare_linear", "blend_dare_ties");
  CAPTURE(name);
  const EditedAdapter peft("llama", name);
  const BlendRecipe recipe = read_answers("llama").at(name).blend.value_or(BlendRecipe{});
  const AdapterContent blend = make_blend("llama", recipe, peft.model);
  REQUIRE(blend.tensors().size() == peft.tensors.size());
  for (const auto& [key, tensor] : peft.tensors) {
    CAPTURE(key);
    CHECK_THAT(blend.tensors().at(key).floats(), Catch::Approx(tensor.floats()).margin(1e-6));
  }
  CHECK(make_blend("llama", recipe, peft.model).hash() == blend.hash());
}

TEST_CASE("a blend keeps its parts' grown tables and tokenizer") {
  const EditedAdapter part("llama", "grown_lora");
  const AdapterContent blend = make_blend("llama", {{{"grown_lora", 1}, {"grown_lora", 1}}}, part.model);
  CHECK(check_adapter(blend, part.model).vocab == 387);
  CHECK(blend.text_files() == part.original.text_files());
}

TEST_CASE("what can't be blended is refused") {
  const Architecture model = read_architecture(model_folder("llama"));
  const auto refusal = [&](const BlendRecipe& recipe) {
    return refusal_of([&] { make_blend("llama", recipe, model); });
  };
  CHECK_THAT(refusal({}), Contains("from 1 to 16"));
  CHECK_THAT(refusal({{{"r1", 1}, {"r5", 1}}}), Contains("ranks 1 and 5") && Contains("cat"));
  CHECK_THAT(refusal({{{"r1", 1}, {"dora", 1}}}), Contains("part 2") && Contains("magnitude"));
  CHECK_THAT(refusal({{{"own_head", 1}}}), Contains("lm_head.weight"));
  CHECK_THAT(refusal({{{"r1", 1}, {"alora", 1}}}), Contains("alora_invocation_tokens"));
  CHECK_THAT(refusal({{{"r1", NAN}}}), Contains("weight nan"));
  CHECK_THAT(refusal({{{"r1", 1e300}}}), Contains("weight 1e+300"));
  CHECK_THAT(refusal({{{"r1", 1}}, {BlendStrategy::ties, 1.5}}), Contains("density"));
  CHECK(parse_blend_strategy("DARE_ties") == BlendStrategy::dare_ties);
  CHECK_THAT(refusal_of([] { parse_blend_strategy("svd"); }), Contains("svd") && Contains("dare_linear"));
}

}  // namespace
}  // namespace troupe::test
