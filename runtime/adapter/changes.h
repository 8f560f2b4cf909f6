#pragma once

// An adapter as a list of changes to one model's modules. Checking, packing and blending all start here.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/adapter/content.h"
#include "runtime/adapter/lora_config.h"
#include "runtime/model/architecture.h"
#include "runtime/model/matrix_stack.h"

namespace troupe {

// A GPU's step has room for this rank's partial sums. A higher one would fail everybody's step.
inline constexpr int kMaxAdapterRank = 16384;

// A tensor of the content with its key, or null.
using KeyedTensor = const NamedTensors::value_type*;

struct ExpertUpdates {
  MatrixStack down;          // [rank, inputs]
  MatrixStack up;            // [outputs, rank]
  bool shares_down = false;  // with the site before: a fused gate and up projection have one lora_A
};

struct ModuleChange {
  std::string path;  // in the model that was trained
  int rank = 0;
  double scale = 0;
  KeyedTensor down = nullptr;  // [rank, inputs]
  KeyedTensor up = nullptr;    // [outputs, rank]
  bool transposed = false;     // both are the other way round: a head that shares the embedding's
  KeyedTensor up_bias = nullptr;
  KeyedTensor magnitude = nullptr;
  std::optional<ExpertUpdates> experts;  // in the place of `down` and `up`
  std::shared_ptr<const void> joined;    // holds `down` and `up`, if they were made of several tensors

  KeyedTensor weight = nullptr;  // replaces a norm's weight, or a whole table
  bool own_weight = false;       // it is from modules_to_save, and not the table underneath
  KeyedTensor bias = nullptr;
  KeyedTensor token_rows = nullptr;  // replace the table's rows at token_ids
  std::vector<kernels::TokenId> token_ids;
};

// Its tensors are the content's, which must outlive it.
struct AdapterChanges {
  LoraConfig config;
  int vocab = 0;
  std::map<int, ModuleChange> sites;
  KeyedTensor score = nullptr;  // a classifier's [labels, hidden], which takes the place of the head
  std::vector<std::string> warnings;
};

// A module's size under an adapter's vocabulary. An embedding's inputs are its entries.
struct ModuleSize {
  int inputs = 0;
  int outputs = 0;
  int rows = 0;
};

ModuleSize module_size(const Module& module, int vocab);

// A lookup table, as opposed to a matrix that multiplies.
inline bool is_embedding(const Module& module) {
  return module.kind == ModuleKind::embedding || module.kind == ModuleKind::positions;
}

// Accounts for every tensor and config field, or refuses the adapter.
AdapterChanges resolve_changes(const AdapterContent& content, const Architecture& architecture);

}  // namespace troupe
