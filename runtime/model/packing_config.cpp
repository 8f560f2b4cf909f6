#include "runtime/model/packing_config.h"

#include <algorithm>
#include <cctype>

#include "runtime/common/error.h"

namespace troupe {
namespace {

using kernels::Packing;

void require_value(const ConfigFields& config, const std::string& key, const Json& supported) {
  if (config.has(key) && config.json()[key] != supported)
    config.refuse_field(key, "Troupe supports only " + supported.dump());
}

void check_compressed_tensors(const ConfigFields& config) {
  for (const char* key : {"sparsity_config", "transform_config"}) require_value(config, key, Json::object());
  const ConfigFields groups = config.object("config_groups");
  for (const auto& group : groups.json().items()) {
    const ConfigFields weights = groups.object(group.key()).object("weights");
    require_value(weights, "type", "float");
    require_value(weights, "num_bits", 8);
    require_value(weights, "symmetric", true);
    require_value(weights, "group_size", 128);
    require_value(weights, "block_structure", {128, 128});
  }
}

Packing packing_in(const ConfigFields& config) {
  const std::string method = config.has("load_in_4bit") ? "bitsandbytes" : config.text("quant_method");
  if (method == "bitsandbytes") {
    require_value(config, "load_in_4bit", true);
    if (config.text("bnb_4bit_quant_type") != "nf4")
      config.refuse_field("bnb_4bit_quant_type", "Troupe supports only nf4");
    return Packing::nf4;
  }
  if (method == "compressed-tensors") {
    check_compressed_tensors(config);
  } else if (method == "fp8" || method == "fbgemm_fp8") {
    require_value(config, "fmt", "e4m3");
    require_value(config, "weight_block_size", {128, 128});
  } else {
    config.refuse_field("quant_method",
                        "Troupe reads bitsandbytes (NF4), and fp8, fbgemm_fp8 and compressed-tensors (FP8)");
  }
  return Packing::fp8;
}

std::vector<std::string> unpacked_modules(const ConfigFields& config) {
  std::vector<std::string> names;
  for (const char* key : {"llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers"}) {
    if (!config.has(key)) continue;
    for (const Json& entry : config.json()[key]) {
      if (!entry.is_string()) config.refuse_field(key, "it must list modules' names");
      std::string name = entry;
      if (const size_t wrapper = name.find("language_model."); wrapper != std::string::npos)
        name.erase(wrapper, name.find('.', wrapper) + 1 - wrapper);
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace

void choose_packing(const ConfigFields& file, Packing at_load, Architecture& model) {
  if (!file.has("quantization_config")) return pack_projections(model, at_load);
  const ConfigFields config = file.object("quantization_config");
  const Packing stored = packing_in(config);
  if (at_load != Packing::none && at_load != stored) {
    refuse("{}: the model is stored in {}, so it can't be quantised to {}", file.where(), name_of(stored),
           name_of(at_load));
  }
  model.stored_packed = true;
  pack_projections(model, stored, unpacked_modules(config));
}

void pack_projections(Architecture& model, Packing packing, const std::vector<std::string>& left_out) {
  if (packing != Packing::none && model.shape.experts.count > 0)
    refuse("Troupe serves experts only in bf16, so this {} model can't be in {}", model.family,
           name_of(packing));
  model.packing = packing;
  for (Module& module : model.modules) {
    const auto names_it = [path = "." + module.path + "."](const std::string& name) {
      return path.find("." + name + ".") != std::string::npos;
    };
    if (module.kind != ModuleKind::linear || module.narrow || std::ranges::any_of(left_out, names_it))
      continue;
    if (packing != Packing::none && module.columns % kernels::kPackedBlock != 0) {
      refuse("the model's {} has {} inputs, but {} needs a multiple of {}", module.path, module.columns,
             name_of(packing), kernels::kPackedBlock);
    }
    module.packing = packing;
  }
}

std::string_view name_of(Packing packing) {
  return packing == Packing::nf4 ? "nf4" : packing == Packing::fp8 ? "fp8" : "none";
}

Packing parse_packing(std::string_view name) {
  std::string lower(name);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (lower == "none") return Packing::none;
  if (lower == "nf4" || lower == "bitsandbytes-nf4") return Packing::nf4;
  if (lower == "fp8") return Packing::fp8;
  refuse("unknown quantisation \"{}\": use nf4, fp8 or none", name);
}

}  // namespace troupe
