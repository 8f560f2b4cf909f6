// The readers of quantised checkpoints. tests/peft compares their models' answers.

#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <cstring>
#include <regex>

#include "runtime/common/files.h"
#include "runtime/model/decoder.h"
#include "tests/support/files.h"
#include "tests/support/raw_checkpoint.h"
#include "tests/support/sites.h"

namespace troupe::test {
namespace {

using Catch::Contains;
using kernels::Bf16;

const std::vector<std::string> kToolWritten = {
    "llama_gptq",     "llama_gptq_desc_act", "llama_gptq_mixed", "llama_awq",          "llama_w4a16",
    "llama_ct_mixed", "llama_nvfp4",         "llama_mxfp4",      "llama_modelopt_fp8", "llama_modelopt_nvfp4",
    "qwen3_moe_gptq", "qwen3_moe_fp8",       "gpt_oss_mxfp4"};
const std::string kDown = "model.layers.0.mlp.down_proj";

struct Opened {
  explicit Opened(const RawCheckpoint& files) {
    files.save(folder.path());
    model = read_architecture(folder.path());
    weights = open_checkpoint(folder.path(), model);
  }

  const Module& module(const std::string& path) const { return model.modules.at(site_at(model, path)); }

  std::vector<Bf16> values(const std::string& path, int expert = 0) const {
    std::vector<Bf16> all(size_t{1} * module(path).rows * module(path).columns);
    weights->read_block(module(path), {0, 0, module(path).columns, expert}, all);
    return all;
  }

  TempFolder folder;
  Architecture model;
  std::unique_ptr<Weights> weights;
};

template <class Value>
void overwrite(RawTensor& tensor, size_t index, Value value) {
  std::memcpy(&tensor.bytes.at(index * sizeof value), &value, sizeof value);
}

TEST_CASE("each format dequantises to the very values of its own tool") {
  const std::string name = GENERATE(from_range(kToolWritten));
  const MappedFile file(source_path("tests/data/models") / name / "dequantised.safetensors");
  const auto [key, tensor] = *parse_safetensors(file.bytes(), "the sample").tensors.begin();
  std::vector<Bf16> wanted(tensor.elements());
  tensor.read(0, wanted);

  std::smatch parts;
  const std::string path = key.substr(0, key.rfind('.'));
  const bool expert = std::regex_match(path, parts, std::regex(R"((.*experts)\.(\d+)(\..*))"));
  const std::vector<Bf16> got =
      Opened(RawCheckpoint(name))
          .values(expert ? parts.str(1) + parts.str(3) : path, expert ? std::stoi(parts[2]) : 0);
  CAPTURE(name);
  // Zero has two signs.
  CHECK(std::ranges::equal(got, wanted, {}, kernels::to_float, kernels::to_float));
}

TEST_CASE("the settings alone say which modules the tensors hold packed") {
  const std::string name = GENERATE(from_range(kToolWritten));
  const Opened whole{RawCheckpoint(name)};
  remove(whole.folder.path() / "model.safetensors");
  const Architecture planned = read_architecture(whole.folder.path());
  const Sharding sharding = shard_model(planned, {1, 2});
  int packed = 0;
  for (const LayerSites& layer : planned.layers) {
    for (const std::vector<int>& sites : layer.matrices()) {
      CAPTURE(name, planned.modules[sites.front()].path);
      const MatrixForm form = matrix_form(planned, sharding, sites);
      CHECK(form.packing == matrix_form(whole.model, sharding, sites).packing);
      packed += form.packing.packed() ? 1 : 0;
    }
  }
  CHECK(packed >= 4);
  CHECK(Decoder::weight_bytes(planned, sharding) == Decoder::weight_bytes(whole.model, sharding));
}

TEST_CASE("the tensors decide where the settings are vague") {
  RawCheckpoint files("llama_gptq_desc_act");
  const std::vector<Bf16> before = Opened(files).values(kDown);
  files.config["quantization_config"]["desc_act"] = false;
  const std::string plain = "model.layers.1.mlp.down_proj";
  std::erase_if(files.tensors, [&](const auto& entry) { return entry.first.starts_with(plain); });
  files.tensors[plain + ".weight"] = RawCheckpoint("llama").tensors.at(plain + ".weight");
  const Opened opened(files);
  CHECK(opened.module(kDown).format.reordered);
  CHECK((opened.values(kDown) == before));
  CHECK_FALSE(opened.module(plain).packed);
}

TEST_CASE("projections that share their input but not its order are widened") {
  RawCheckpoint files("llama_gptq_desc_act");
  files.tensors.at("model.layers.0.mlp.up_proj.g_idx") =
      files.tensors.at("model.layers.1.self_attn.q_proj.g_idx");
  const Opened opened(files);
  CHECK_FALSE(opened.module("model.layers.0.mlp.gate_proj").packed);
  CHECK(opened.module("model.layers.1.mlp.gate_proj").packed);
}

TEST_CASE("an old GPTQ checkpoint has its settings in a file of their own, and biases of zeros") {
  RawCheckpoint files("llama_gptq");
  const std::vector<Bf16> wanted = Opened(files).values(kDown);
  files.config.erase("quantization_config");
  files.tensors[kDown + ".bias"] = {"F16", {64}, std::string(128, '\0')};
  const TempFolder folder;
  files.save(folder.path());
  folder.write("quantize_config.json", "\xEF\xBB\xBF{\"bits\": 4,\r\n \"group_size\": 64}\r\n");
  const Architecture model = read_architecture(folder.path(), Quantisation::gptq);
  std::vector<Bf16> got(wanted.size());
  open_checkpoint(folder.path(), model)->read_rows(model.modules.at(site_at(model, kDown)), 0, got);
  CHECK((got == wanted));
}

TEST_CASE("settings in their older or looser forms give the same weights") {
  RawCheckpoint files("llama_w4a16");
  const std::vector<Bf16> wanted = Opened(files).values(kDown);
  Json settings = files.config["quantization_config"];
  settings["sparsity_config"] = {{"format", "dense"}, {"global_sparsity", 0.14}};
  files.config.erase("quantization_config");
  files.config["compression_config"] = settings;
  files.tensors["model.layers.0.self_attn.k_scale"] = {"F32", {}, std::string(4, '\0')};
  const Opened opened(files);
  CHECK((opened.values(kDown) == wanted));
  CHECK(opened.weights->read_kv_scales(0) == std::vector(4, 1.0F));
}

TEST_CASE("neither a tool's leftover settings nor files that Git LFS has not fetched mislead") {
  const TempFolder folder;
  RawCheckpoint("llama").save(folder.path());
  folder.write("quantize_config.json", R"({"bits": 4})");
  CHECK(read_architecture(folder.path(), Quantisation::nf4).quantisation == Quantisation::nf4);
  std::filesystem::remove(folder.path() / "model.safetensors");
  CHECK(read_architecture(folder.path(), Quantisation::nf4).quantisation == Quantisation::nf4);
  RawCheckpoint("llama_nf4").save(folder.path());
  folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  CHECK(read_architecture(folder.path()).stored_packed);
}

TEST_CASE("experts have one width in all layers, however many are quantised") {
  Json config = RawCheckpoint("qwen3_moe").config;
  config["moe_intermediate_size"] = 192;
  Json& settings = config["quantization_config"] = {{"quant_algo", "MIXED_PRECISION"}};
  Json::object_t layers;
  for (size_t expert = 0; expert <= kMaxJsonKeys; ++expert)
    layers.emplace_back(fmt::format("mtp.experts.{}.up_proj", expert), Json{{"quant_algo", "unheard of"}});
  layers.emplace_back("model.layers.0.mlp.experts", Json{{"quant_algo", "NVFP4"}});
  settings["quantized_layers"] = layers;
  const TempFolder folder;
  folder.write("config.json", config.dump());
  const Architecture model = read_architecture(folder.path());
  const Sharding sharding = shard_model(model, {0, 2});
  std::vector<bool> packed;
  for (const LayerSites& layer : model.layers) {
    if (!layer.experts) continue;
    packed.push_back(model.modules[layer.experts->down].packed);
    CHECK(sharding.sites[layer.experts->down].columns.count == sharding.shape.experts.width);
  }
  CHECK(packed == std::vector{true, false});
}

TEST_CASE("GPTQ's first version takes one off whole words of zero points") {
  RawCheckpoint first("llama_gptq");
  RawCheckpoint second = first;
  second.config["quantization_config"]["checkpoint_format"] = "gptq_v2";
  constexpr uint32_t kZeroPoints = 0x80F0A003;
  for (size_t word = 0; word < first.tensors.at(kDown + ".qzeros").bytes.size() / 4; ++word) {
    overwrite(first.tensors.at(kDown + ".qzeros"), word, kZeroPoints - 0x11111111);
    overwrite(second.tensors.at(kDown + ".qzeros"), word, kZeroPoints);
  }
  CHECK((Opened(first).values(kDown) == Opened(second).values(kDown)));
}

TEST_CASE("experts in FP8 may be stacked in one tensor") {
  RawCheckpoint files("qwen3_moe_fp8");
  const Opened apart(files);
  const std::string experts = "model.layers.0.mlp.experts.";
  for (const std::string suffix : {"", "_scale_inv"}) {
    RawTensor& stack = files.tensors[fmt::format("{}down_proj{}", experts, suffix)];
    RawTensor& fused = files.tensors[fmt::format("{}gate_up_proj{}", experts, suffix)];
    for (int expert = 0; expert < 6; ++expert) {
      const auto take = [&](const char* name, RawTensor& into) {
        const RawTensor part =
            files.tensors.extract(fmt::format("{}{}.{}_proj.weight{}", experts, expert, name, suffix))
                .mapped();
        into.type = part.type;
        // A scale for each row, since the gate's and up's would share a block.
        for (int row = 0; row < (suffix.empty() ? 1 : 64); ++row) into.bytes += part.bytes;
      };
      take("down", stack);
      take("gate", fused);
      take("up", fused);
    }
    stack.shape = {6, 64, suffix.empty() ? 64 : 1};
    fused.shape = {6, 128, suffix.empty() ? 64 : 1};
  }
  const Opened stacked(files);
  for (const char* name : {"gate_proj", "up_proj", "down_proj"})
    CHECK((stacked.values(experts + name, 4) == apart.values(experts + name, 4)));
}

TEST_CASE("a checkpoint's scales for the cache reach each KV head") {
  RawCheckpoint files(GENERATE("llama_ct_mixed", "llama_modelopt_fp8"));
  for (auto& [key, tensor] : files.tensors) {
    if (key.find("layers.0.") == std::string::npos || !key.ends_with("v_scale")) continue;
    tensor = {"F32", {2, 1, 1}, std::string(8, '\0')};
    overwrite(tensor, 0, 0.25F);
    overwrite(tensor, 1, 0.75F);
  }
  const std::vector<float> scales = Opened(files).weights->read_kv_scales(0);
  REQUIRE(scales.size() == 4);
  CHECK(scales[0] == scales[1]);
  CHECK(scales[0] < 0.1F);
  CHECK(std::vector(scales.begin() + 2, scales.end()) == std::vector{0.25F, 0.75F});
}

TEST_CASE("a setting that can't be honoured is refused by name, with no tensors at hand") {
  const auto [name, changes, cause] = GENERATE(table<std::string, std::string, std::string>({
      {"llama_gptq", R"({"quant_method": "aqlm"})", R"(quant_method is "aqlm")"},
      {"llama_gptq", R"({"bits": 3})", "bits is 3"},
      {"llama_gptq", R"({"group_size": 24})", "group_size is 24"},
      {"llama_gptq", R"({"checkpoint_format": "marlin"})", R"(checkpoint_format is "marlin")"},
      {"llama_gptq", R"({"pack_dtype": "int16"})", "pack_dtype"},
      {"llama_gptq", R"({"dynamic": {"+:.*down.*": {"bits": 2}}})", "bits is 2"},
      {"llama_gptq", R"({"dynamic": {"-:(": {}}})", "regular expression"},
      {"llama_awq", R"({"version": "GEMV"})", R"(version is "GEMV")"},
      {"llama_w4a16", R"({"transform_config": {"config_groups": {}}})", "transform_config"},
      {"llama_w4a16", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparsity_config: format"},
      {"llama_w4a16", R"({"kv_cache_scheme": {"type": "int", "num_bits": 8}})", "kv_cache_scheme: type"},
      {"llama_w4a16", R"({"config_groups": {"group_0": {"format": "marlin-24"}}})", "marlin-24"},
      {"llama_w4a16", R"({"config_groups": {"group_0": {"input_activations": {"num_bits": 8}}}})",
       "input_activations"},
      {"llama_nvfp4", R"({"config_groups": {"group_0": {"weights": {"group_size": 64}}}})",
       "group_size is 64"},
      {"llama_modelopt_fp8", R"({"quant_algo": "W4A8_AWQ"})", "W4A8_AWQ"},
      {"llama_modelopt_fp8", R"({"kv_cache_quant_algo": "NVFP4"})", "kv_cache_quant_algo"},
  }));
  Json config = RawCheckpoint(name).config;
  config["quantization_config"].merge_patch(Json::parse(changes));
  const TempFolder folder;
  folder.write("config.json", config.dump());
  CHECK_THROWS_WITH(read_architecture(folder.path()), Contains(cause));
}

TEST_CASE("a damaged quantised tensor is refused by name") {
  using Damage = std::function<void(RawTensor&)>;
  const auto [name, tensor, damage] = GENERATE(table<std::string, std::string, Damage>({
      {"llama_gptq_desc_act", ".g_idx", [](RawTensor& t) { overwrite(t, 0, -1); }},
      {"llama_gptq_desc_act", ".g_idx", [](RawTensor& t) { overwrite(t, 0, 4); }},
      {"llama_gptq_desc_act", ".g_idx", [](RawTensor& t) { std::ranges::fill(t.bytes, 0); }},
      {"llama_gptq", ".qweight", [](RawTensor& t) { std::swap(t.shape[0], t.shape[1]); }},
      {"llama_awq", ".qzeros", [](RawTensor& t) { t.bytes.resize(4); }},
      {"llama_awq", ".bias", [](RawTensor& t) { t = {"F16", {64}, std::string(128, 'a')}; }},
      {"llama_awq", ".pre_quant_scale", [](RawTensor& t) { t = {"F16", {1}, "aa"}; }},
      {"llama_nvfp4", ".weight_global_scale", [](RawTensor& t) { overwrite(t, 0, 0.0F); }},
      {"llama_mxfp4", ".weight_scale", [](RawTensor& t) { t.type = "F8_E4M3"; }},
  }));
  RawCheckpoint files(name);
  damage(files.tensors[kDown + tensor]);
  CHECK_THROWS_WITH(Opened(files), Contains("layers.0.mlp.down_proj" + tensor));
}

TEST_CASE("a scale that is not a number is refused as it is read") {
  const auto [name, tensor] = GENERATE(table<std::string, std::string>(
      {{"llama_gptq", ".scales"}, {"llama_nvfp4", ".weight_scale"}, {"llama_mxfp4", ".weight_scale"}}));
  RawCheckpoint files(name);
  overwrite(files.tensors.at(kDown + tensor), 3, uint16_t{0xFFFF});
  CHECK_THROWS_WITH(Opened(files).values(kDown), Contains(kDown) && Contains("not finite"));
}

TEST_CASE("a quantisation that is asked for must be the checkpoint's") {
  const auto folder = [](const char* name) { return source_path("tests/data/models") / name; };
  CHECK(read_architecture(folder("llama_awq"), parse_quantisation("AWQ_Marlin")).quantisation ==
        Quantisation::awq);
  CHECK(read_architecture(folder("llama_fp8_channel"), Quantisation::fp8).stored_packed);
  CHECK_THROWS_WITH(read_architecture(folder("llama_awq"), Quantisation::nf4), Contains("stored in awq"));
  CHECK_THROWS_WITH(read_architecture(folder("llama"), Quantisation::gptq), Contains("not stored in gptq"));
}

TEST_CASE("small floats round to the nearest value, ties to even") {
  for (int code = 0; code < 0x7E; ++code) {
    const float low = kernels::fp8_to_float(code), high = kernels::fp8_to_float(code + 1);
    CHECK(kernels::to_fp8(-low) == (code | 0x80));
    CHECK(kernels::to_fp8((low + high) / 2) == code + code % 2);
    CHECK(kernels::to_fp8(0.49F * low + 0.51F * high) == code + 1);
  }
  CHECK(kernels::fp8_to_float(kernels::to_fp8(1e9F)) == kernels::kLargestFp8);
  CHECK(kernels::to_fp8(INFINITY) == kernels::kFp8Nan);
  int wrong = 0;
  for (int code = 0; code < 0x7C00; ++code)
    wrong += kernels::to_f16(kernels::f16_to_float(code)) != code ? 1 : 0;
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace troupe::test
