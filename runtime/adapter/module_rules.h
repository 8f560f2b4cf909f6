#pragma once

#include <string_view>

#include "runtime/adapter/content.h"
#include "runtime/adapter/lora_config.h"
#include "runtime/model/architecture.h"
#include "runtime/model/pattern_matcher.h"

namespace troupe {

// Whether `path` is `name`, or ends with it just after a dot.
bool path_ends_with(std::string_view path, std::string_view name);

// What a config says of each module, by PEFT's rules. A `path` is the module's in the model that was trained.
// Refuses what PatternMatcher does.
class ModuleRules {
 public:
  explicit ModuleRules(const LoraConfig& config) : config_(config) {}

  bool is_target(const Module& module, std::string_view path);
  // Whether target_parameters names it.
  bool is_target_parameter(std::string_view key) const;
  // Whether modules_to_save names it, or a module that holds it.
  bool is_saved(std::string_view path) const;
  int rank(std::string_view path);
  double scale(std::string_view path);

 private:
  bool in_chosen_layer(const Module& module, std::string_view path);
  double look_up(std::string_view field, const NumberPatterns& patterns, std::string_view path,
                 double otherwise);

  const LoraConfig& config_;
  PatternMatcher matcher_{std::string(kAdapterConfigFile)};
};

}  // namespace troupe
