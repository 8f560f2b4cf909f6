#pragma once

// What each quantising tool's settings say of a model's modules.

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "runtime/model/config_fields.h"
#include "runtime/model/weight_format.h"

namespace troupe {

// Where some tools keep their settings, in place of config.json.
inline constexpr std::string_view kQuantisationFiles[] = {"hf_quant_config.json", "quantize_config.json",
                                                          "quant_config.json"};

// The spellings of one module's path.
using Spellings = std::span<const std::string>;

struct QuantisationConfig {
  Quantisation method = Quantisation::none;
  bool only_fp8 = false;
  // The format that the module has, if it is quantised at all.
  std::function<WeightFormat(Spellings)> format_of;
  // Whether the settings leave the module unquantised. Tools differ in the details, so the tensors decide
  // where they are at hand.
  std::function<bool(Spellings)> leaves_out;
  bool has_own_file = false;  // which may have been left beside plain weights
};

// Empty if the model is not quantised. Refuses, by name, a format or a setting that Troupe can't honour.
std::optional<QuantisationConfig> read_quantisation_config(const std::filesystem::path& folder,
                                                           const ConfigFields& file);

}  // namespace troupe
