#pragma once

// Updates whose tensors don't map one to one onto modules: those of experts, and of a projection that was
// trained in parts. docs/adapters.md has the layouts.

#include <map>
#include <string>

#include "runtime/adapter/changes.h"
#include "runtime/adapter/module_rules.h"
#include "runtime/adapter/tensor_key.h"

namespace troupe {

class SplitTensors {
 public:
  SplitTensors(const Architecture& model, const LoraConfig& config, ModuleRules& rules);

  // Takes the tensor, if it is for experts or for such a part.
  bool take(const TensorKey& key, KeyedTensor tensor);
  bool empty() const { return holders_.empty(); }
  // Adds their changes, and refuses what is incomplete or misshapen.
  void resolve(std::map<int, ModuleChange>& sites);

 private:
  struct Pair {
    std::string path;
    KeyedTensor down = nullptr;
    KeyedTensor up = nullptr;
  };
  using Pairs = std::map<std::string, Pair>;  // by what follows the holder's path

  // What stands around an expert's number in a path.
  struct Spelling {
    std::string_view before;
    std::string_view after;
  };

  void resolve_experts(const ExpertSites& experts, Pairs& pairs, std::map<int, ModuleChange>& sites);
  void add_fused(const ExpertSites& experts, const Pair& pair, std::map<int, ModuleChange>& sites);
  ModuleChange stacked(const Module& module, const Pair& pair);
  std::optional<ModuleChange> one_by_one(const Module& module, int outputs, const Spelling& spelling,
                                         Pairs& pairs);
  ModuleChange join_parts(const Module& module, const Pairs& pairs);
  ModuleChange begin_change(const Pair& pair, const std::string& rule_path, bool is_target, int most_rank);

  const Architecture& model_;
  const LoraConfig& config_;
  ModuleRules& rules_;
  // A holder is a layer's module of experts, or its fused projection.
  std::map<std::string, int> expert_layers_;       // by the bare path of what holds the experts
  std::map<std::string, int> recurrent_layers_;    // by the bare path of the projection, without "qkv"
  std::map<std::pair<int, bool>, Pairs> holders_;  // by layer, and whether they are its experts'
  size_t absent_bytes_ = 0;
};

}  // namespace troupe
