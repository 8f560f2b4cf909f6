#include "runtime/adapter/module_rules.h"

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

bool is_named(std::string_view path, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return path_ends_with(path, name); });
}

}  // namespace

bool path_ends_with(std::string_view path, std::string_view name) {
  return path.ends_with(name) && (path.size() == name.size() || path[path.size() - name.size() - 1] == '.');
}

bool ModuleRules::is_target(const Module& module, std::string_view path) {
  const ModuleChoice& excluded = config_.excluded;
  if (module.kind == ModuleKind::norm || is_saved(path) || is_named(path, excluded.names)) return false;
  if (excluded.regex && matcher_.matches("exclude_modules", *excluded.regex, path)) return false;

  const ModuleChoice& targets = config_.targets;
  if (targets.regex == "all-linear")
    return module.kind == ModuleKind::linear && in_chosen_layer(module, path);
  if (targets.regex) return matcher_.matches("target_modules", *targets.regex, path);
  if (std::ranges::count(targets.names, path)) return true;
  return is_named(path, targets.names) && in_chosen_layer(module, path);
}

bool ModuleRules::is_target_parameter(std::string_view key) const {
  return is_named(key, config_.parameters);
}

bool ModuleRules::in_chosen_layer(const Module& module, std::string_view path) {
  if (config_.layers.empty()) return true;
  if (!std::ranges::count(config_.layers, module.layer)) return false;
  return config_.layers_pattern.empty() ||
         std::ranges::any_of(config_.layers_pattern, [&](const std::string& pattern) {
           return matcher_.matches("layers_pattern", pattern, path, R"((?:.*\.)?)", R"(\.\d+\..*)");
         });
}

bool ModuleRules::is_saved(std::string_view path) const {
  while (!is_named(path, config_.modules_to_save)) {
    const size_t dot = path.rfind('.');
    if (dot == path.npos) return false;
    path = path.substr(0, dot);
  }
  return true;
}

int ModuleRules::rank(std::string_view path) {
  return static_cast<int>(look_up("rank_pattern", config_.rank_pattern, path, config_.rank));
}

double ModuleRules::scale(std::string_view path) {
  const double r = rank(path);
  return look_up("alpha_pattern", config_.alpha_pattern, path, config_.alpha) /
         (config_.rslora ? std::sqrt(r) : r);
}

double ModuleRules::look_up(std::string_view field, const NumberPatterns& patterns, std::string_view path,
                            double otherwise) {
  for (const auto& [pattern, value] : patterns) {
    if (matcher_.matches(field, pattern, path, R"((.*\.)?()", ")")) return value;
  }
  return otherwise;
}

}  // namespace troupe
