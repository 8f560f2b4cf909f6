#pragma once

// The fields of adapter_config.json that bear on inference.

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/step.h"
#include "runtime/common/printable.h"

namespace troupe {

// PEFT takes either a list of names or one regular expression.
struct ModuleChoice {
  std::vector<std::string> names;
  std::optional<std::string> regex;

  bool empty() const { return names.empty() && !regex; }
};

using NumberPatterns = std::vector<std::pair<std::string, double>>;  // in file order

struct TrainableTokens {
  std::string module;  // the end of its path; empty: the input embedding
  std::vector<kernels::TokenId> ids;
};

struct LoraConfig {
  bool classifier = false;  // its task_type is SEQ_CLS
  int rank = 8;
  double alpha = 8;
  NumberPatterns rank_pattern;
  NumberPatterns alpha_pattern;
  bool rslora = false;
  std::optional<bool> dora;  // torchtune leaves it out
  bool lora_bias = false;
  bool ensure_weight_tying = false;

  ModuleChoice targets;
  ModuleChoice excluded;
  std::vector<std::string> parameters;  // target_parameters
  bool expert_blocks = false;           // each expert's columns of a fused lora_B lie together
  std::vector<int> layers;              // empty: all
  std::vector<std::string> layers_pattern;
  std::vector<std::string> modules_to_save;
  std::vector<TrainableTokens> trainable_tokens;
  std::vector<kernels::TokenId> invocation;

  std::string base_model;
  std::vector<std::string> warnings;

  bool names_targets() const { return !targets.empty() || !parameters.empty(); }
};

// Refuses another PEFT method, a value of the wrong type, and any active field of PEFT's that Troupe can't
// honour. A field that PEFT itself would ignore gives a warning.
LoraConfig parse_lora_config(std::string_view json);

}  // namespace troupe
