#include "bench/load/random_adapter.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <fstream>
#include <random>
#include <set>

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/model/safetensors.h"

namespace troupe::load {
namespace {

constexpr int kMaxRandomRank = 1024;

// Each output of a matrix with `inputs` columns then has about half its inputs' size.
std::vector<kernels::Bf16> random_matrix(int64_t outputs, int64_t inputs, std::mt19937_64& random) {
  const float scale = 1 / (32768 * std::sqrt(static_cast<float>(inputs)));
  std::vector<kernels::Bf16> values(outputs * inputs);
  uint64_t bits = 0;
  for (size_t i = 0; i < values.size(); ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random();
    values[i] = kernels::to_bf16(scale * static_cast<float>(static_cast<int16_t>(bits)));
  }
  return values;
}

void write_whole(const std::filesystem::path& file, std::string_view bytes) {
  if (!(std::ofstream(file, std::ios::binary) << bytes << std::flush))
    refuse("cannot write {}", file.string());
}

}  // namespace

void write_random_adapter(const std::filesystem::path& folder, const Architecture& architecture, int rank,
                          std::span<const std::string> targets, uint64_t seed) {
  if (rank < 1 || rank > kMaxRandomRank) refuse("a rank must be from 1 to {}", kMaxRandomRank);
  std::mt19937_64 random(seed);
  std::deque<std::vector<kernels::Bf16>> storage;
  Safetensors weights;
  const auto add = [&](const std::string& key, int64_t rows, int64_t columns, int64_t experts = 0) {
    const auto& values =
        storage.emplace_back(random_matrix(std::max<int64_t>(experts, 1) * rows, columns, random));
    weights.tensors["base_model.model." + key] = {
        DType::bf16,
        experts > 0 ? std::vector{experts, rows, columns} : std::vector{rows, columns},
        {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0])}};
  };

  std::set<std::string> found;
  bool transposed = false;
  for (const Module& module : architecture.modules) {
    const std::string name = module.path.substr(module.path.rfind('.') + 1);
    if (module.kind != ModuleKind::linear || (!targets.empty() && std::ranges::count(targets, name) == 0))
      continue;
    found.insert(name);
    if (module.experts == 0) {
      add(module.path + ".lora_A.weight", rank, module.columns);
      add(module.path + ".lora_B.weight", module.rows, rank);
      transposed = module.transposed;
      continue;
    }
    const char* part = name == "gate_proj" ? ".w1" : name == "up_proj" ? ".w3" : ".w2";
    const std::string path = architecture.layers[module.layer].experts->path + part;
    add(path + ".lora_A.weight", rank, module.columns, module.experts);
    add(path + ".lora_B.weight", module.rows, rank, module.experts);
  }
  for (const std::string& target : targets) {
    if (!found.contains(target)) refuse("the model has no linear layer named {}", target);
  }

  const Json config = {
      {"peft_type", "LORA"},       {"task_type", "CAUSAL_LM"}, {"r", rank},
      {"lora_alpha", rank / 16.0}, {"target_modules", found},  {"fan_in_fan_out", transposed}};
  create_directories(folder);
  write_whole(folder / "adapter_model.safetensors", write_safetensors(weights));
  write_whole(folder / "adapter_config.json", config.dump(2));
}

}  // namespace troupe::load
