// How model folders are read and refused. tests/peft holds the arithmetic to transformers.

#include <catch2/catch.hpp>
#include <cmath>

#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/model/safetensors.h"
#include "runtime/model/weights.h"
#include "tests/support/files.h"

namespace troupe::test {
namespace {

using Catch::Contains;

Json small_llama() {
  return {{"model_type", "llama"},  {"hidden_size", 64},        {"intermediate_size", 96},
          {"num_hidden_layers", 2}, {"num_attention_heads", 1}, {"vocab_size", 10}};
}

Architecture described(const Json& changes) {
  Json config = small_llama();
  config.update(changes);
  const TempFolder folder;
  folder.write("config.json", config.dump());
  return read_architecture(folder.path());
}

// Zeros, for each module of a Llama.
Safetensors zero_tensors(const Architecture& model) {
  static const std::string kZeros(1 << 16, '\0');
  Safetensors file;
  for (const Module& module : model.modules) {
    std::vector<int64_t> shape = {module.rows};
    if (module.kind != ModuleKind::norm) shape.push_back(module.columns);
    file.tensors[module.path + ".weight"] = {
        DType::bf16, shape, std::string_view(kZeros).substr(0, 2 * module.rows * module.columns)};
  }
  return file;
}

TEST_CASE("transformers 4 and 5 spell the same RoPE") {
  Json scaling = {{"rope_type", "llama3"},
                  {"factor", 8},
                  {"low_freq_factor", 1},
                  {"high_freq_factor", 4},
                  {"original_max_position_embeddings", 64}};
  const RopeTable four =
      *described({{"rope_theta", 5e5}, {"rope_scaling", scaling}}).layers[0].attention->rope;
  scaling["rope_theta"] = 5e5;
  const RopeTable five = *described({{"rope_parameters", scaling}}).layers[0].attention->rope;
  CHECK(four.frequencies == five.frequencies);
  CHECK(four.frequencies.front() == 1);
  CHECK(four.frequencies.back() == Approx(std::pow(5e5, -62.0 / 64) / 8));
}

TEST_CASE("linear RoPE scaling lengthens the context, but for Gemma 3, whose config counts it already") {
  const Json linear = {{"rope_type", "linear"}, {"factor", 4}};
  const char* key = GENERATE("rope_scaling", "rope_parameters");
  CHECK(described({{"max_position_embeddings", 2048}, {key, linear}}).max_context == 8192);
  const Json gemma = {{"model_type", "gemma3_text"},
                      {"max_position_embeddings", 2048},
                      {"num_key_value_heads", 1},
                      {"sliding_window_pattern", 1},
                      {"rope_scaling", linear}};
  CHECK(described(gemma).max_context == 2048);
}

TEST_CASE("FP8 is planned from its settings alone, as they come beside the config or in it") {
  const TempFolder folder;
  Json config = small_llama();
  config["intermediate_size"] = 128;
  SECTION("ModelOpt's own file") {
    folder.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  }
  SECTION("a dense sparsity_config") {
    config["quantization_config"] = Json::parse(R"({"sparsity_config": {"format": "dense"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}}})");
    config["quantization_config"]["quant_method"] = GENERATE("compressed-tensors", "fp8");
  }
  folder.write("config.json", config.dump());
  const Architecture model = read_architecture(folder.path());
  CHECK(model.quantisation == Quantisation::fp8);
  CHECK(model.modules[model.layers[0].attention->out].packed);
}

TEST_CASE("a config that can't be honoured is refused by its field") {
  const auto [changes, cause] = GENERATE(table<const char*, const char*>({
      {R"({"model_type": "mixtral"})", "model_type is \"mixtral\""},
      {R"({"hidden_size": null})", "hidden_size is missing"},
      {R"({"hidden_size": "64"})", "hidden_size is \"64\""},
      {R"({"intermediate_size": 100})", "intermediate_size comes to 100"},
      {R"({"num_hidden_layers": 1000000})", "num_hidden_layers"},
      {R"({"num_attention_heads": 2, "num_key_value_heads": 3})", "num_key_value_heads"},
      {R"({"hidden_act": "relu2"})", "hidden_act is \"relu2\""},
      {R"({"rope_scaling": {"type": "axial"}})", "rope_type is \"axial\""},
      {R"({"model_type": "granitemoe", "num_experts_per_tok": 9})", "num_experts_per_tok is 9"},
      {R"({"model_type": "granitemoe", "num_local_experts": 2000})", "num_experts is 2000"},
      {R"({"model_type": "qwen3_moe", "num_key_value_heads": 1, "mlp_only_layers": "0"})", "mlp_only_layers"},
      {R"({"model_type": "qwen3_moe", "use_sliding_window": true})", "use_sliding_window"},
      {R"({"model_type": "gpt_oss", "num_key_value_heads": 1, "swiglu_limit": 0})", "swiglu_limit is 0"},
      {R"({"model_type": "qwen3_5_text", "num_key_value_heads": 1})", "some layer full_attention"},
      {R"({"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 3})", "linear_conv_kernel_dim is 3"},
      {R"({"model_type": "qwen3_5_text", "num_key_value_heads": 1, "linear_key_head_dim": 256})",
       "linear_key_head_dim is 256"},
      {R"({"model_type": "gemma4_text", "use_bidirectional_attention": "all"})",
       "use_bidirectional_attention"},
      {R"({"model_type": "gemma4_text", "num_key_value_heads": 1})", "vocab_size_per_layer_input"},
      {R"({"model_type": "gemma4_text", "num_key_value_heads": 1, "num_kv_shared_layers": 1})",
       "num_kv_shared_layers is 1"},
      {R"({"model_type": "gemma4_text", "num_key_value_heads": 1, "per_layer_config": {"0": {"head_dim": 64}}})",
       "per_layer_config"},
      {R"({"model_type": "gemma4_text", "num_key_value_heads": 1, "per_layer_config": {"01": {"sliding_window": 4}}})",
       "sliding_window"},
      {R"({"rope_scaling": {"type": "linear", "factor": 0}})", "factor is 0"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"model_type": "granite", "logits_scaling": 0})", "logits_scaling is 0"},
      {R"({"model_type": "smollm3", "num_key_value_heads": 1, "no_rope_layers": [1]})", "no_rope_layers"},
      {R"({"model_type": "smollm3", "use_sliding_window": true})", "use_sliding_window"},
      {R"({"model_type": "olmo3", "rope_parameters": {"rope_type": "yarn"}})", "rope_parameters"},
      {R"({"model_type": "mistral3", "text_config": {"model_type": "qwen3"}})", "model_type is \"qwen3\""},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "quant_method is \"hqq\""},
      {R"({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true})",
       "scale_attn_by_inverse_layer_idx"},
  }));
  CHECK_THROWS_WITH(described(Json::parse(changes)), Contains(cause) && Contains("config.json"));
}

TEST_CASE("a config saved on Windows reads the same") {
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : small_llama().dump(2)) text += letter == '\n' ? "\r\n" : std::string(1, letter);
  const TempFolder folder;
  folder.write("Zoë's 模型/config.json", text);
  CHECK(read_architecture(folder.path() / "Zoë's 模型").shape.intermediate == 96);
}

TEST_CASE("Gemma 3 with an image half is read through its text model") {
  Json text = small_llama();
  text.update({{"num_key_value_heads", 1}, {"num_hidden_layers", 6}, {"sliding_window", 32}});
  const Architecture model = described({{"model_type", "gemma3"}, {"text_config", text}});
  CHECK(model.layers[4].attention->window == 32);
  CHECK(model.layers[5].attention->window == 0);

  Safetensors file;
  for (const auto& [key, tensor] : zero_tensors(model).tensors)
    file.tensors["language_model." + key] = tensor;
  file.tensors["vision_tower.patches.weight"] = file.tensors.begin()->second;
  const TempFolder folder;
  folder.write("model.safetensors", write_safetensors(file));
  CHECK(open_checkpoint(folder.path(), model)->read_norm(model.modules[model.final_norm]).size() == 64);
}

TEST_CASE("Mistral 3's text model is tied as the outer config says, or else as its own does") {
  Json text = small_llama();
  text.update({{"model_type", "ministral3"}, {"num_key_value_heads", 1}, {"tie_word_embeddings", true}});
  Json config = {{"model_type", "mistral3"}, {"text_config", text}};
  CHECK(described(config).family == "ministral3");
  CHECK(described(config).tied_head);
  config["tie_word_embeddings"] = false;
  config["text_config"].erase("model_type");
  CHECK(described(config).family == "mistral");
  CHECK_FALSE(described(config).tied_head);
}

TEST_CASE("without lists of layers, every fourth has no RoPE in SmolLM3 and no window in OLMo 3") {
  const auto layers_of = [](const char* type) {
    return described({{"model_type", type}, {"num_hidden_layers", 8}, {"num_key_value_heads", 1}}).layers;
  };
  const int layer = GENERATE(range(0, 8));
  CHECK(layers_of("smollm3")[layer].attention->rope.has_value() == (layer % 4 != 3));
  CHECK(layers_of("olmo3")[layer].attention->window == (layer % 4 != 3 ? 4096 : 0));
}

TEST_CASE("Gemma's pages hold as many layers as waste little") {
  const auto [type, layers, in_page] = GENERATE(table<const char*, int, int>({{"gemma2", 26, 13},
                                                                              {"gemma2", 42, 21},
                                                                              {"gemma3_text", 26, 4},
                                                                              {"gemma3_text", 48, 8},
                                                                              {"gemma", 18, 18}}));
  const Json config = {{"model_type", type}, {"num_hidden_layers", layers}, {"num_key_value_heads", 1}};
  CHECK(described(config).shape.layers_in_page() == in_page);
}

TEST_CASE("a wrapper's default doesn't tie a text model that has its own head") {
  Json text = small_llama();
  text.update({{"model_type", "mistral"}, {"num_key_value_heads", 1}, {"tie_word_embeddings", false}});
  CHECK_FALSE(described({{"model_type", "mistral3"}, {"text_config", text}, {"tie_word_embeddings", true}})
                  .tied_head);
}

TEST_CASE("Gemma 4's pages hold only the layers with KV of their own, of either size of heads") {
  // E2B's layers: four in five have a window, and the last 20 of 35 read an earlier one's KV.
  const Architecture model = described({{"model_type", "gemma4_text"},
                                        {"num_hidden_layers", 35},
                                        {"num_key_value_heads", 1},
                                        {"sliding_window_pattern", 5},
                                        {"num_kv_shared_layers", 20},
                                        {"vocab_size_per_layer_input", 10}});
  CHECK(model.cache_windows == std::vector{0, 512, 512});
  CHECK(model.shape.page_layers == 6);
  CHECK(model.shape.global.page_layers == 3);
  CHECK(model.layers[33].attention->kv_layer == 13);
  CHECK(model.layers[34].attention->kv_layer == 14);
  CHECK(model.is_unused("layers.15.self_attn.k_proj.weight"));
  CHECK_FALSE(model.is_unused("layers.1.self_attn.k_proj.weight"));
}

TEST_CASE("a checkpoint that differs from its config is refused by tensor") {
  Architecture model = described(Json::object());
  Safetensors file = zero_tensors(model);
  const std::string ones(2 * 10 * 64, '\1');
  const TempFolder folder;
  const auto open = [&] {
    folder.write("model.safetensors", write_safetensors(file));
    return open_checkpoint(folder.path(), model);
  };
  REQUIRE_NOTHROW(open());

  SECTION("missing") {
    file.tensors.erase("model.layers.1.mlp.up_proj.weight");
    CHECK_THROWS_WITH(open(), Contains("lacks tensor model.layers.1.mlp.up_proj.weight"));
  }
  SECTION("misshapen") {
    file.tensors["lm_head.weight"].shape = {64, 10};
    CHECK_THROWS_WITH(open(), Contains("lm_head.weight has shape [64, 10]") && Contains("[10, 64]"));
  }
  SECTION("unused") {
    file.tensors["model.layers.0.self_attn.q_proj.bias"] = file.tensors["model.norm.weight"];
    CHECK_THROWS_WITH(open(), Contains("layers.0.self_attn.q_proj.bias"));
  }
  SECTION("tied, with a head of its own") {
    model.tied_head = true;
    file.tensors["lm_head.weight"].bytes = ones;
    CHECK_THROWS_WITH(open(), Contains("tie_word_embeddings"));
  }
}

TEST_CASE("an index may list as many tensors as Qwen3-Next has") {
  const Architecture model = described(Json::object());
  const TempFolder folder;
  SortedJson index;
  for (int tensor = 0; tensor < 76000; ++tensor)
    index["weight_map"][std::to_string(tensor)] = "all.safetensors";
  folder.write("model.safetensors.index.json", index.dump());
  folder.write("all.safetensors", write_safetensors(zero_tensors(model)));
  CHECK_NOTHROW(open_checkpoint(folder.path(), model));
}

TEST_CASE("a missing or damaged weights file is named") {
  const Architecture model = described(Json::object());
  const std::string whole = write_safetensors(zero_tensors(model));
  const TempFolder folder;
  CHECK_THROWS_WITH(open_checkpoint(folder.path(), model), Contains("neither model.safetensors"));
  folder.write("model.safetensors.index.json", R"({"weight_map": {"lm_head.weight": "part-2.safetensors"}})");
  CHECK_THROWS_WITH(open_checkpoint(folder.path(), model), Contains("part-2.safetensors: No such file"));

  const auto [content, cause] = GENERATE_COPY(table<std::string, const char*>({
      {"", "truncated"},
      {whole.substr(0, 50), "truncated"},
      {whole.substr(0, whole.size() - 1), "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
  }));
  folder.write("part-2.safetensors", content);
  CHECK_THROWS_WITH(open_checkpoint(folder.path(), model), Contains("part-2.safetensors") && Contains(cause));
}

}  // namespace
}  // namespace troupe::test
