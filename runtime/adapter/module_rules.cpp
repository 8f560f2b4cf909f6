#include "runtime/adapter/module_rules.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "runtime/adapter/content.h"
#include "runtime/common/error.h"

namespace troupe {

// Counts steps over all matches, so that the same config is always accepted or always refused, and soon.
class ModuleRules::Matcher {
 public:
  Matcher() { pcre2_set_callout(context_.get(), count_step, &steps_left_); }

  // Whether all of `path` matches `pattern`, once that is put between `before` and `after`.
  bool matches(std::string_view field, std::string_view pattern, std::string_view path,
               std::string_view before = {}, std::string_view after = {}) {
    const std::string regex = fmt::format("{}{}{}", before, pattern, after);
    Code& code = compiled_.try_emplace(regex, nullptr, pcre2_code_free).first->second;
    if (!code) code = compile(field, pattern, regex);
    steps_left_ -= std::ssize(regex);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(path.data()), path.size(), 0, 0,
                                   match_.get(), context_.get());
    if (result < PCRE2_ERROR_NOMATCH || steps_left_ < 0) {
      refuse("{}: {} takes too long to match, at {:.200}; simplify it", kAdapterConfigFile, field, pattern);
    }
    return result >= 0;
  }

 private:
  using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;

  static int count_step(pcre2_callout_block*, void* steps_left) {
    return --*static_cast<int64_t*>(steps_left) < 0 ? PCRE2_ERROR_CALLOUT : 0;
  }

  Code compile(std::string_view field, std::string_view pattern, const std::string& regex) {
    constexpr int kStepsToCompileByte = 20;
    steps_left_ -= kStepsToCompileByte * std::ssize(regex);
    int error = 0;
    size_t offset = 0;
    Code code(
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(),
                      PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_AUTO_CALLOUT, &error, &offset, nullptr),
        pcre2_code_free);
    if (!code) {
      PCRE2_UCHAR cause[128];
      pcre2_get_error_message(error, cause, sizeof cause);
      refuse("{}: {} has the regular expression {:.200}, which can't be used: {}", kAdapterConfigFile, field,
             pattern, reinterpret_cast<const char*>(cause));
    }
    return code;
  }

  // A pattern of its own for each of 900 modules takes about half of this.
  int64_t steps_left_ = 200'000'000;
  std::unordered_map<std::string, Code> compiled_;
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

namespace {

bool is_named(std::string_view path, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return path_ends_with(path, name); });
}

}  // namespace

bool path_ends_with(std::string_view path, std::string_view name) {
  return path.ends_with(name) && (path.size() == name.size() || path[path.size() - name.size() - 1] == '.');
}

ModuleRules::ModuleRules(const LoraConfig& config) : config_(config), matcher_(std::make_unique<Matcher>()) {}
ModuleRules::~ModuleRules() = default;

bool ModuleRules::is_target(const Module& module, std::string_view path) {
  const ModuleChoice& excluded = config_.excluded;
  if (module.kind == ModuleKind::norm || is_saved(path) || is_named(path, excluded.names)) return false;
  if (excluded.regex && matcher_->matches("exclude_modules", *excluded.regex, path)) return false;

  const ModuleChoice& targets = config_.targets;
  if (targets.regex == "all-linear")
    return module.kind == ModuleKind::linear && in_chosen_layer(module, path);
  if (targets.regex) return matcher_->matches("target_modules", *targets.regex, path);
  if (std::ranges::count(targets.names, path)) return true;
  return is_named(path, targets.names) && in_chosen_layer(module, path);
}

bool ModuleRules::in_chosen_layer(const Module& module, std::string_view path) {
  if (config_.layers.empty()) return true;
  if (!std::ranges::count(config_.layers, module.layer)) return false;
  return config_.layers_pattern.empty() ||
         std::ranges::any_of(config_.layers_pattern, [&](const std::string& pattern) {
           return matcher_->matches("layers_pattern", pattern, path, R"((?:.*\.)?)", R"(\.\d+\..*)");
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
    if (matcher_->matches(field, pattern, path, R"((.*\.)?()", ")")) return value;
  }
  return otherwise;
}

}  // namespace troupe
