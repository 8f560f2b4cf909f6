#include "runtime/adapter/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

// What publishers put in a model's name. The more telling marks come first.
constexpr std::pair<std::string_view, std::string_view> kPrecisionMarks[] = {
    {"bf16", "bf16"}, {"nvfp4", "nvfp4"}, {"mxfp4", "mxfp4"}, {"bnb-4bit", "nf4"}, {"nf4", "nf4"},
    {"fp4", "nvfp4"}, {"fp8", "fp8"},     {"int8", "int8"},   {"w8a", "int8"},     {"8bit", "int8"},
    {"int4", "int4"}, {"w4a", "int4"},    {"4bit", "int4"},   {"gptq", "int4"},    {"awq", "int4"}};

std::string_view precision_named(std::string_view name) {
  std::string lower = ascii_lower(name);
  std::ranges::replace(lower, '_', '-');
  for (const auto& [mark, precision] : kPrecisionMarks) {
    if (lower.find(mark) != std::string::npos) return precision;
  }
  return "bf16";
}

}  // namespace

std::optional<std::string> precision_warning(std::string_view base_name, const Architecture& served) {
  std::set<std::string_view> precisions;
  for (const Module& module : served.modules) {
    if (module.packed) precisions.insert(name_of(module.format.packing));
  }
  if (precisions.empty()) precisions.insert("bf16");
  const std::string_view named = precision_named(base_name);
  if (precisions.contains(named)) return std::nullopt;
  return fmt::format(
      "by its name, its base {} is in {}, but the model is served in {}; an adapter answers best in the "
      "precision that it was trained on",
      base_name, named, fmt::join(precisions, " and "));
}

}  // namespace troupe
