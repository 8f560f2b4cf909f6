#include "runtime/adapter/tensor_key.h"

#include <algorithm>

namespace troupe {
namespace {

// What follows the module's path. The first that fits counts.
constexpr std::pair<std::string_view, TensorRole> kKeyEndings[] = {
    {".lora_A.weight", TensorRole::down},
    {".lora_B.weight", TensorRole::up},
    {".lora_B.bias", TensorRole::up_bias},
    {".lora_embedding_A", TensorRole::embedding_down},
    {".lora_embedding_B", TensorRole::embedding_up},
    {".lora_magnitude_vector", TensorRole::magnitude},
    {".lora_magnitude_vector.weight", TensorRole::magnitude},
    {".lora_velora_embed", TensorRole::training_state},
    {".base_layer.token_adapter.trainable_tokens_delta", TensorRole::token_rows},
    {".token_adapter.trainable_tokens_delta", TensorRole::token_rows},
    {".base_layer.token_adapter.base_layer.weight", TensorRole::base_weight},
    {".token_adapter.base_layer.weight", TensorRole::base_weight},
    {".base_layer.weight", TensorRole::base_weight},
    {".original_module.weight", TensorRole::base_weight},
    {".modules_to_save.weight", TensorRole::saved_weight},
    {".weight", TensorRole::weight},
    {".original_module.bias", TensorRole::base_bias},
    {".modules_to_save.bias", TensorRole::bias},
    {".base_layer.bias", TensorRole::bias},
    {".bias", TensorRole::bias},
};

// Left behind by PEFT's adapter name, torch.compile, DistributedDataParallel, FSDP and checkpointing.
constexpr std::string_view kStrayParts[] = {"default", "_orig_mod", "module", "_fsdp_wrapped_module",
                                            "_checkpoint_wrapped_module"};
constexpr std::string_view kWrappingModels[] = {"base_model.", "model.", "language_model.", "transformer."};

std::string without_stray_parts(std::string_view key) {
  std::string kept;
  for (size_t start = 0; start <= key.size();) {
    const std::string_view part = key.substr(start, key.find('.', start) - start);
    if (!std::ranges::count(kStrayParts, part)) kept.append(kept.empty() ? "" : ".").append(part);
    start += part.size() + 1;
  }
  return kept;
}

}  // namespace

TensorKey parse_tensor_key(std::string_view key) {
  const std::string cleaned = without_stray_parts(key);
  std::string_view name = cleaned;
  constexpr std::string_view kPeftPrefix = "base_model.model.";
  while (name.starts_with(kPeftPrefix)) name.remove_prefix(kPeftPrefix.size());

  if (name.find(".lora_monteclora_sampler.") != name.npos) return {{}, TensorRole::training_state};
  for (const auto& [ending, role] : kKeyEndings) {
    if (name.ends_with(ending)) return {std::string(name.substr(0, name.size() - ending.size())), role};
  }
  return {};
}

std::string bare_module_path(std::string_view path) {
  const auto wraps = [&](std::string_view prefix) { return path.starts_with(prefix); };
  while (std::ranges::any_of(kWrappingModels, wraps)) path.remove_prefix(path.find('.') + 1);
  return std::string(path);
}

}  // namespace troupe
