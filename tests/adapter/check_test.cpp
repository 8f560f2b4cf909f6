// What is served and what is refused. tests/peft checks that what is served is right.

#include <cmath>

#include "edited_adapter.h"

namespace troupe::test {
namespace {

using Catch::Contains;
using Names = std::vector<std::string>;

const std::string kQuery = "model.layers.0.self_attn.q_proj";

std::string refusal(const EditedAdapter& adapter) {
  std::string message = refusal_of([&] { adapter.check(); });
  CHECK(refusal_of([&] { adapter.pack(); }) == message);
  return message;
}

TEST_CASE("a summary says what an adapter holds and costs") {
  const EditedAdapter plain("llama", "patterns");
  const AdapterSummary summary = check_adapter(plain.original, plain.model, "models/LLaMA/");
  CHECK(summary.kinds == Names{"LoRA", "rsLoRA"});
  CHECK(summary.ranks == std::vector{2, 4, 9});
  CHECK(summary.changed_modules == 14);
  CHECK(summary.exact);
  CHECK(summary.warnings.empty());
  CHECK_THAT(describe(summary), Contains("2, 4, 9") && Contains("q_proj") && Contains("KiB"));
  CHECK_THAT(describe(check_adapter(plain.original, plain.model, "acme/other")),
             Contains("warning") && Contains("llama") && Contains("acme/other"));

  const AdapterSummary grown = EditedAdapter("llama", "grown_tokens").check();
  CHECK(grown.kinds == Names{"trained tokens", "own embedding", "LoRA", "own head", "resized vocabulary"});
  CHECK_THAT(describe(grown), Contains("387 tokens") && Contains("at most") && Contains("tokenizer.json"));
}

TEST_CASE("trainers' spellings of the keys give the same pack") {
  const auto [from, to] = GENERATE(table<std::string, std::string>({
      {"base_model.model.", ""},
      {"base_model.model.", "base_model.model.base_model.model."},
      {"base_model.model.", "_orig_mod.base_model.model."},
      {"base_model.model.", "module.base_model.model."},
      {"base_model.model.", "base_model.model.language_model."},
      {".model.layers.", ".model.language_model.layers."},
      {".self_attn.", "._checkpoint_wrapped_module.self_attn."},
      {"lora_A.", "lora_A.default."},
      {"lora_embedding_B", "lora_embedding_B.default"},
      {"magnitude_vector", "magnitude_vector.weight"},
      {"magnitude_vector", "magnitude_vector.default.weight"},
      {"lm_head.weight", "lm_head.modules_to_save.default.weight"},
  }));
  CAPTURE(from, to);
  for (const char* name : {"dora", "own_head"}) {
    EditedAdapter adapter("llama", name);
    adapter.respell(from, to);
    CHECK(adapter.packs_as_before());
  }
}

TEST_CASE("trainers' configs give the same pack") {
  EditedAdapter adapter("llama", "r5");
  SECTION("torchtune's few fields") {
    adapter.config = {
        {"peft_type", "LORA"},
        {"r", 5},
        {"lora_alpha", 7.0},
        {"target_modules", {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}}};
  }
  SECTION("all-linear, not expanded") { adapter.config["target_modules"] = "all-linear"; }
  SECTION("no targets") { adapter.config["target_modules"] = nullptr; }
  SECTION("Unsloth's") {
    adapter.config["target_modules"] =
        R"((?:.*?(?:language|text).*?(?:self_attn|mlp).*?_proj.*?)|(?:\bmodel\.layers\.[\d]{1,}\.(?:self_attn|mlp)\.\w+_proj))";
    adapter.config["auto_mapping"] = {{"unsloth_fixed", true}};
  }
  SECTION("Axolotl's patterns") { adapter.config.update({{"r", 64}, {"rank_pattern", {{".*_proj", 5}}}}); }
  SECTION("unknown fields that are off, and training state") {
    adapter.config.update({{"future", nullptr}, {"use_future", false}, {"future_config", Json::object()}});
    adapter.config.update(
        {{"init_lora_weights", "Gaussian"}, {"peft_type", "lora"}, {"modules_to_save", {"score"}}});
    adapter.fill(kQuery + ".lora_velora_embed", {4});
  }
  CHECK(adapter.packs_as_before());
}

TEST_CASE("a field that PEFT ignores changes nothing, and is named in a warning") {
  EditedAdapter adapter("llama", "r5");
  adapter.config.update({{"unsloth_load_in_4bit", true}, {"unsloth_training_method", "qlora"}, {"R", 99}});
  adapter.config["peft_version"] = GENERATE(Json(), Json("0.9.0"), Json("0.22.1"), Json("0.22.0.dev0"));
  CHECK(adapter.packs_as_before());
  CHECK_THAT(describe(adapter.check()), Contains("unsloth_load_in_4bit, unsloth_training_method, R"));
}

TEST_CASE("a field of PEFT's in another spelling is not passed over") {
  EditedAdapter adapter("llama", "r5");
  adapter.config.erase("lora_alpha");
  adapter.config[GENERATE("LORA_ALPHA", "lora-alpha", " lora_alpha")] = 7;
  CHECK_THAT(refusal(adapter), Contains("write lora_alpha"));
}

TEST_CASE("updates that have no effect, or a scale that nobody chose, get a warning") {
  EditedAdapter adapter("llama", "r1");
  const auto warned = [&] { return describe(adapter.check()); };
  CHECK_THAT(warned(), !Contains("warning"));
  SECTION("no scale") {
    adapter.config["lora_alpha"] = GENERATE(Json(0), Json(0.0));
    CHECK_THAT(warned(), Contains("lora_alpha is 0"));
    adapter.config["lora_alpha"] = nullptr;
    CHECK_THAT(warned(), Contains("default of 8"));
    adapter.config["alpha_pattern"] = {{"q_proj", 2}, {"v_proj", 0}};
    CHECK_THAT(warned(), Contains("alpha_pattern is 0 for v_proj"));
  }
  SECTION("saved before training") {
    for (const auto& [key, tensor] : adapter.original.tensors()) {
      if (key.ends_with("lora_B.weight")) adapter.fill(key.substr(adapter.key("").size()), tensor.shape, 0);
    }
    CHECK_THAT(warned(), Contains("each lora_B is zero"));
  }
}

TEST_CASE("Tinker's all-linear has its own name for the head, and may leave out a kind of projection") {
  EditedAdapter adapter("llama", "r1");
  adapter.fill("lm_head.lora_A.weight", {1, 64});
  adapter.fill("lm_head.lora_B.weight", {384, 1});
  adapter.config["target_modules"].push_back("lm_head");
  const std::string as_peft_saves_it = bytes_of(adapter.pack());
  adapter.respell("lm_head", "model.unembed_tokens");
  adapter.config["target_modules"] = "all-linear";
  CHECK(bytes_of(adapter.pack()) == as_peft_saves_it);
  CHECK_THAT(describe(adapter.check()), Contains(" k_proj is a target but has no tensors"));
  adapter.drop("layers.1.self_attn.q_proj");
  CHECK_THAT(refusal(adapter), Contains("includes model.layers.1.self_attn.q_proj"));
}

TEST_CASE("DoRA with no use_dora, as torchtune saves it, is served unless its order is in doubt") {
  EditedAdapter adapter("gemma3", "dora");
  adapter.config.erase("use_dora");
  CHECK(adapter.packs_as_before());
  CHECK_THAT(describe(adapter.check()), Contains("served as DoRA"));

  EditedAdapter rotary("llama", "dora");
  rotary.config.erase("use_dora");
  CHECK_THAT(refusal(rotary), Contains("k_proj.lora_magnitude_vector") && Contains("torchtune"));
}

TEST_CASE("a tied head's copy of the embedding's tensors may be left out") {
  EditedAdapter adapter("qwen3", GENERATE("tied_lora", "saved_tied", "grown", "shrunk"));
  adapter.drop("lm_head");
  CHECK(adapter.packs_as_before());
}

TEST_CASE("a config that can't be honoured is refused by field and value") {
  const auto [change, words] = GENERATE(table<std::string, std::string>({
      {R"({"peft_type": "PREFIX_TUNING"})", "PREFIX_TUNING"},
      {R"({"task_type": "TOKEN_CLS"})", "TOKEN_CLS"},
      {R"({"init_lora_weights": "pissa_niter_4"})", "path_initial_model_for_weight_conversion"},
      {R"({"init_lora_weights": "olora"})", "olora"},
      {R"({"init_lora_weights": "corda"})", "corda"},
      {R"({"init_lora_weights": "lora_ga"})", "lora_ga"},
      {R"({"init_lora_weights": "loftq"})", "LoftQ"},
      {R"({"layer_replication": [[0, 2], [1, 2]]})", "layer_replication = [[0,2],[1,2]]"},
      {R"({"target_parameters": ["mlp.experts"]})", "target_parameters"},
      {R"({"use_qalora": true})", "use_qalora"},
      {R"({"use_bdlora": {"nblocks": 2}})", "use_bdlora"},
      {R"({"kasa_config": {"beta": 1}})", "kasa_config"},
      {R"({"arrow_config": {"top_k": 3}})", "arrow_config"},
      {R"({"use_future": true, "peft_version": "0.23.0"})", "use_future = true"},
      {R"({"use_future": true, "peft_version": "1.0.0rc1"})", "newer than 0.22"},
      {R"({"use_future": true, "peft_version": "0.22.1.dev0@UNKNOWN"})", "newer than 0.22"},
      {R"({"r": 0})", "r = 0"},
      {R"({"r": 16385})", "the limit is 16384"},
      {R"({"r": "1"})", "must be a number"},
      {R"({"r": 2})", "has shape [1, 64]"},
      {R"({"lora_alpha": 1e300})", "lora_alpha"},
      {R"({"use_rslora": "false"})", "true or false"},
      {R"({"rank_pattern": {"(": 1}})", "rank_pattern has the regular expression ("},
      {R"({"alpha_pattern": {"(.*)*(.*)*(.*)*\\d\\d": 1}})", "alpha_pattern takes too long"},
      {R"({"alpha_pattern": {"\u001b(": 1}})", "regular expression ?("},
      {R"({"use_dora": true})", "use_dora is true"},
      {R"({"lora_bias": true})", "lora_bias is true"},
      {R"({"target_modules": ["q_proj"]})", "v_proj.lora_A.weight is for a module"},
      {R"({"layers_to_transform": 0})", "layers.1.self_attn.q_proj.lora_A.weight is for a module"},
      {R"({"target_modules": ["q_proj", "v_proj", "o_proj"]})", "includes model.layers.0.self_attn.o_proj"},
      {R"({"modules_to_save": ["lm_head"]})", "modules_to_save includes lm_head"},
      {R"({"trainable_token_indices": [5]})", "trainable_token_indices includes model.embed_tokens"},
      {R"({"trainable_token_indices": {"wte": [5]}})", "names wte"},
      {R"({"alora_invocation_tokens": [384]})", "alora_invocation_tokens has 384"},
      {R"({"alora_invocation_tokens": [3], "task_type": null})", "only for CAUSAL_LM"},
  }));
  EditedAdapter adapter("llama", "r1");
  adapter.config.update(Json::parse(change));
  CHECK_THAT(refusal_of([&] { adapter.check(); }), Contains(words));
}

TEST_CASE("regular expressions are limited in length and memory") {
  EditedAdapter adapter("llama", "r1");
  const auto refusal = [&] { return refusal_of([&] { adapter.check(); }); };
  SECTION("one long one") {
    adapter.config["exclude_modules"] = std::string(8193, 'a');
    CHECK_THAT(refusal(), Contains("exclude_modules") && Contains("more than 8192 bytes"));
  }
  SECTION("short ones that compile to much") {
    for (int i = 0; i < 1000; ++i) adapter.config["alpha_pattern"][fmt::format("(?:ab){{1500}}{}", i)] = 1;
    CHECK_THAT(refusal(), Contains("over 16 MiB"));
  }
  SECTION("one that keeps much to go back to") {
    adapter.config["exclude_modules"] = replaced(std::string(1000, 'x'), "x", "(|)");
    CHECK_THAT(refusal(), Contains("exclude_modules takes too long"));
  }
}

TEST_CASE("a tensor that can't be used is refused by key") {
  const auto [name, shape, value, words] =
      GENERATE(table<std::string, std::vector<int64_t>, float, std::string>({
          {kQuery + ".lora_B.weight", {255, 1}, 1, "has shape [255, 1]"},
          {kQuery + ".lora_B.weight", {256}, 1, "call for [256, 1]"},
          {kQuery + ".lora_B.weight", {0}, 1, "DeepSpeed"},
          {kQuery + ".lora_B.weight", {256, 1}, NAN, "NaN"},
          {kQuery + ".lora_A.weight", {1, 64}, -INFINITY, "infinity"},
          {kQuery + ".lora_A.default.weight", {1, 64}, 1, "the same thing"},
          {kQuery + ".lora_B.bias", {256}, 1, "needs lora_bias"},
          {kQuery + ".lora_magnitude_vector", {256}, 1, "needs use_dora"},
          {kQuery + ".lora_diag", {1}, 1, "no part of a LoRA"},
          {kQuery + ".base_layer.bias", {256}, 1, "no counterpart"},
          {kQuery + ".weight", {256, 64}, 1, "whole linear layer"},
          {"model.layers.0.mlp.up_proj.lora_A.weight", {1, 64}, 1, "no lora_B"},
          {"model.layers.0.mlp.up_proj.lora_B.weight", {128, 1}, 1, "no lora_A"},
          {"model.layers.2.self_attn.q_proj.lora_A.weight", {1, 64}, 1, "of 2 layers lacks"},
          {"score.weight", {2, 64}, 1, "SEQ_CLS"},
          {"model.norm.weight", {65}, 1, "call for [64]"},
          {"lm_head.weight", {384, 32}, 1, "call for [384, 64]"},
          {"lm_head.token_adapter.trainable_tokens_delta", {1, 64}, 1, "needs trainable_token_indices"},
      }));
  EditedAdapter adapter("llama", "r1");
  adapter.fill(name, shape, value);
  CHECK_THAT(refusal(adapter), Contains(name) && Contains(words));
}

TEST_CASE("tables that don't add up are refused") {
  SECTION("grown on one side of an untied model") {
    EditedAdapter adapter("llama", "r1");
    adapter.fill("model.embed_tokens.weight", {387, 64});
    CHECK_THAT(refusal(adapter), Contains("no new rows for lm_head"));
    adapter.fill("lm_head.weight", {388, 64});
    CHECK_THAT(refusal(adapter), Contains("call for [387, 64]"));
  }
  SECTION("a trained token beyond the tables") {
    EditedAdapter adapter("qwen3", "tokens");
    adapter.config["trainable_token_indices"] = {400, 401, 402};
    CHECK(adapter.check().vocab == 403);
    adapter.config["trainable_token_indices"] = {400, 401, 403};
    CHECK_THAT(refusal(adapter), Contains("no new rows"));
    adapter.config["trainable_token_indices"] = {400, 401, 2147483647};
    CHECK_THAT(refusal(adapter), Contains("at most 32768"));
  }
  SECTION("tied, yet different") {
    EditedAdapter table("qwen3", GENERATE("shrunk", "saved_tied"));
    table.fill("lm_head.weight", table.tensors.at(table.key("lm_head.weight")).shape);
    CHECK_THAT(refusal(table), Contains("differ"));
    EditedAdapter update("qwen3", "tied_lora");
    update.fill("lm_head.lora_A.weight", {4, 64});
    CHECK_THAT(refusal(update), Contains("ensure_weight_tying"));
  }
  SECTION("aLoRA with a head of its own") {
    EditedAdapter adapter("llama", "own_head");
    adapter.config["alora_invocation_tokens"] = {3};
    CHECK_THAT(refusal(adapter), Contains("lm_head.weight would apply before"));
  }
  SECTION("nothing at all") {
    EditedAdapter adapter("llama", "r1");
    adapter.drop("lora");
    CHECK_THAT(refusal(adapter), Contains("no tensors"));
  }
}

}  // namespace
}  // namespace troupe::test
