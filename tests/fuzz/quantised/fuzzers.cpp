// An input is a line with the number of a test model, one with its quantization_config, and a line for each
// tensor that differs from the model's own: its key, its type, its shape and, after a bar, bytes to begin
// with.

#include <fmt/format.h>

#include <sstream>

#include "kernels/cpu/cpu_backend.h"
#include "runtime/common/error.h"
#include "runtime/model/decoder.h"
#include "tests/fuzz/driver/fuzzer.h"
#include "tests/support/files.h"
#include "tests/support/raw_checkpoint.h"

namespace troupe::fuzz {
namespace {

using test::RawCheckpoint;

constexpr double kMaxTensorBytes = 1 << 18;

const std::map<std::string_view, std::vector<std::string>> kModels = {
    {"gptq", {"llama_gptq", "llama_gptq_desc_act", "llama_gptq_mixed", "qwen3_moe_gptq"}},
    {"awq", {"llama_awq"}},
    {"compressed_tensors", {"llama_w4a16", "llama_ct_mixed", "llama_nvfp4", "llama_mxfp4"}},
    {"modelopt", {"llama_modelopt_fp8", "llama_modelopt_nvfp4"}},
    {"mxfp4", {"gpt_oss_mxfp4"}},
    {"fp8_and_nf4", {"llama_fp8_block", "llama_fp8_channel", "qwen3_moe_fp8", "llama_nf4"}}};

const RawCheckpoint& original(const std::string& name) {
  static std::map<std::string, RawCheckpoint> known;
  return known.try_emplace(name, name).first->second;
}

// One for each tensor of a projection of the first layer, and of its cache.
std::vector<std::string> seeds_of(std::string_view tool) {
  std::vector<std::string> seeds;
  for (size_t number = 0; number < kModels.at(tool).size(); ++number) {
    const RawCheckpoint& model = original(kModels.at(tool)[number]);
    Json settings = model.config.at("quantization_config");
    settings.erase("meta");
    for (const auto& [key, tensor] : model.tensors) {
      const auto has = [&key = key](const char* part) { return key.find(part) != std::string::npos; };
      if (!has("layers.0.") ||
          !(has("k_scale") ||
            (has("down_proj") && (!has("experts.") || has("experts.0") || has("experts.d")))))
        continue;
      seeds.push_back(fmt::format("{}\n{}\n{} {} {} |{}\n", number, settings.dump(), key, tensor.type,
                                  fmt::join(tensor.shape, " "),
                                  tensor.bytes.substr(0, std::min<size_t>(8, tensor.bytes.find('\n')))));
    }
  }
  return seeds;
}

void change_tensor(const std::string& line, RawCheckpoint& model) {
  const size_t bar = std::min(line.find('|'), line.size());
  std::istringstream words(line.substr(0, bar));
  std::string key, type;
  if (!(words >> key >> type)) {
    model.tensors.erase(key);
    return;
  }
  test::RawTensor& tensor = model.tensors[key];
  tensor.type = type;
  tensor.shape.clear();
  double bytes = type.ends_with("64") ? 8 : type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
  for (uint32_t extent = 0; tensor.shape.size() < 5 && words >> extent; bytes *= extent)
    tensor.shape.push_back(extent);
  if (bytes > kMaxTensorBytes) refuse("too much is described");
  tensor.bytes.resize(static_cast<size_t>(bytes));
  if (bar < line.size()) line.copy(tensor.bytes.data(), tensor.bytes.size(), bar + 1);
}

// As a worker and as DoRA read it.
void load(const std::filesystem::path& folder, kernels::Shard shard) {
  const Architecture model = read_architecture(folder);
  const std::unique_ptr<Weights> weights = open_checkpoint(folder, model);
  const Sharding sharding = shard_model(model, shard);
  const auto backend =
      kernels::make_cpu_backend({.shape = sharding.shape, .limits = {1, 1, 1}, .threads = 1});
  const Decoder decoder(model, sharding, *weights, *backend);
  for (const Module& module : model.modules) {
    std::vector<kernels::Bf16> row(module.columns);
    if (module.kind != ModuleKind::norm) weights->read_rows(module, module.rows - 1, row);
  }
}

void run(std::string_view tool, std::string_view input) {
  std::istringstream lines{std::string(input)};
  std::string line;
  std::getline(lines, line);
  const std::vector<std::string>& names = kModels.at(tool);
  RawCheckpoint model = original(names[std::strtoul(line.c_str(), nullptr, 10) % names.size()]);
  std::getline(lines, line);
  model.config["quantization_config"] = parse_json(line, "the settings");
  while (std::getline(lines, line)) change_tensor(line, model);
  const test::TempFolder folder;
  model.save(folder.path());
  load(folder.path(), input.size() % 2 == 0 ? kernels::Shard{} : kernels::Shard{1, 2});
}

template <size_t kTool>
Fuzzer fuzzer_of() {
  static const std::string_view kName = std::next(kModels.begin(), kTool)->first;
  return {kName, [] { return seeds_of(kName); }, [](std::string_view input) { run(kName, input); }};
}

}  // namespace

std::vector<Fuzzer> fuzzers() {
  return {fuzzer_of<0>(), fuzzer_of<1>(), fuzzer_of<2>(), fuzzer_of<3>(), fuzzer_of<4>(), fuzzer_of<5>()};
}

}  // namespace troupe::fuzz
