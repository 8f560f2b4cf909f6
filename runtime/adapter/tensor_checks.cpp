#include "runtime/adapter/tensor_checks.h"

#include <algorithm>
#include <set>

#include "kernels/pack_layout.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

void check_finite(const std::string& key, const TensorView& tensor) {
  constexpr uint16_t kExponent = 0x7F80;
  std::array<kernels::Bf16, 1024> block{};
  for (size_t first = 0; first < tensor.elements(); first += block.size()) {
    tensor.read(first, std::span(block).first(std::min(block.size(), tensor.elements() - first)));
    // A whole block with no early exit, which the compiler turns into vector instructions.
    uint16_t highest = 0;
    for (const kernels::Bf16 value : block) highest = std::max<uint16_t>(highest, value.bits & kExponent);
    if (highest == kExponent)
      refuse("tensor {} holds NaN or infinity; training diverged, so use an earlier checkpoint", key);
  }
}

void check_module(const ModuleChange& change, const Module& module, int vocab) {
  const auto [inputs, outputs, rows] = module_size(module, vocab);
  if (!change.transposed) {  // a transposed update is the embedding's, and is checked there
    check_tensor(change.down, {change.rank, inputs});
    check_tensor(change.up, {outputs, change.rank});
  }
  for (const KeyedTensor vector : {change.up_bias, change.magnitude, change.bias})
    check_tensor(vector, {outputs});
  check_tensor(change.weight, module.kind == ModuleKind::norm ? std::vector<int64_t>{rows}
                                                              : std::vector<int64_t>{rows, module.columns});
  check_tensor(change.token_rows, {std::ssize(change.token_ids), module.columns});

  std::set<int> added;
  for (const int id : change.token_ids) {
    if (id >= rows)
      refuse("trainable_token_indices has {}, but {} has {} rows; correct it", id, module.path, rows);
    if (id >= module.rows) added.insert(id);
  }
  if (!change.weight && module.rows + std::ssize(added) < rows) {
    refuse(
        "the adapter grows the vocabulary from {} to {} tokens, but holds no new rows for {}; train with "
        "both the embedding and the head in modules_to_save",
        module.rows, rows, module.path);
  }
}

void check_score(KeyedTensor score, int hidden) {
  if (!score) {
    refuse(
        "task_type is SEQ_CLS, but the file has no score.weight, and PEFT would make a random one; save the "
        "adapter again with score in modules_to_save");
  }
  const std::vector<int64_t>& shape = score->second.shape;
  const int64_t labels = shape.empty() ? 1 : shape[0];
  if (labels > kernels::kMaxLabels)
    refuse("tensor {} has {} labels; the limit is {}", score->first, labels, kernels::kMaxLabels);
  check_tensor(score, {labels, hidden});
}

// The prompt before the invocation runs on the base alone, which is right only for low-rank updates.
void check_alora(const AdapterChanges& changes, const Architecture& architecture) {
  for (const int id : changes.config.invocation) {
    if (id >= changes.vocab) {
      refuse("alora_invocation_tokens has {}, but the model has {} tokens; correct it", id, changes.vocab);
    }
  }
  for (const auto& [site, change] : changes.sites) {
    const KeyedTensor lookup = is_embedding(architecture.modules[site]) ? change.down : nullptr;
    for (const KeyedTensor tensor :
         {lookup, change.magnitude, change.weight, change.bias, change.token_rows}) {
      if (!tensor) continue;
      refuse("tensor {} would apply before alora_invocation_tokens too; train aLoRA on linear layers alone",
             tensor->first);
    }
  }
}

[[noreturn]] void refuse_untied(KeyedTensor first, KeyedTensor second, std::string_view advice) {
  refuse("tensors {} and {} differ, though this model ties its head to its embedding; {}", first->first,
         second->first, advice);
}

}  // namespace

void refuse_twins(KeyedTensor first, KeyedTensor second) {
  refuse("tensors {} and {} name the same thing; remove one", first->first, second->first);
}

void refuse_half_update(KeyedTensor present, bool has_down) {
  refuse("tensor {} has no {} beside it; the file is incomplete, so save the adapter again", present->first,
         has_down ? "lora_B" : "lora_A");
}

void check_tensor(KeyedTensor tensor, const std::vector<int64_t>& shape) {
  if (!tensor) return;
  const auto& [key, view] = *tensor;
  if (view.elements() == 0) {
    refuse("tensor {} is empty; gather a sharded model's weights (DeepSpeed, FSDP) before saving", key);
  }
  if (view.shape != shape) {
    refuse(
        "tensor {} has shape {}, where this model and {} call for {}; check r and rank_pattern, and that the "
        "adapter was trained on this model",
        key, describe_shape(view.shape), kAdapterConfigFile, describe_shape(shape));
  }
  check_finite(key, view);
}

void check_tensors(const AdapterChanges& changes, const Architecture& architecture) {
  // Also the unchanged modules: a grown vocabulary needs rows in each table.
  for (int site = 0; site < std::ssize(architecture.modules); ++site) {
    const auto change = changes.sites.find(site);
    if (site == architecture.head && changes.config.classifier) {
      check_score(changes.score, architecture.shape.hidden);
    } else {
      check_module(change == changes.sites.end() ? ModuleChange{} : change->second,
                   architecture.modules[site], changes.vocab);
    }
  }
  if (!changes.config.invocation.empty()) check_alora(changes, architecture);
}

KeyedTensor same_tensor(KeyedTensor first, KeyedTensor second, std::string_view advice) {
  if (!first || !second) return first ? first : second;
  const TensorView& a = first->second;
  const TensorView& b = second->second;
  if (a.shape != b.shape || (a.type == b.type ? a.bytes != b.bytes : a.floats() != b.floats())) {
    refuse_untied(first, second, advice);
  }
  return first;
}

void require_transposed(KeyedTensor first, KeyedTensor second, std::string_view advice) {
  const std::vector<int64_t>& shape = first->second.shape;
  if (shape.size() != 2 || second->second.shape != std::vector{shape[1], shape[0]}) {
    refuse_untied(first, second, advice);
  }
  const std::vector<float> a = first->second.floats();
  const std::vector<float> b = second->second.floats();
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] != b[i % shape[1] * shape[0] + i / shape[1]]) refuse_untied(first, second, advice);
  }
}

}  // namespace troupe
