#include "runtime/model/quantisation_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>

#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"
#include "runtime/model/pattern_matcher.h"

namespace troupe {
namespace {

// The first of these keys that the config has, or else the first.
std::string spelling_in(const ConfigFields& config, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return config.has(key); });
  return found == keys.end() ? *keys.begin() : *found;
}

std::string lower_text(const ConfigFields& config, const std::string& key, const std::string& fallback) {
  return config.has(key) ? ascii_lower(config.text(key)) : fallback;
}

std::vector<std::string> listed_names(const ConfigFields& config, std::initializer_list<const char*> keys) {
  std::vector<std::string> names;
  for (const char* key : keys) {
    if (!config.has(key)) continue;
    const auto add = [&](const Json& entry) {
      if (!entry.is_string()) config.refuse_field(key, "it must list modules' names");
      std::string& name = names.emplace_back(entry);
      if (name.ends_with('.') && !name.starts_with("re:")) name.pop_back();
    };
    // GPTQ nests its lists.
    for (const Json& entry : config.json()[key]) std::for_each(entry.begin(), entry.end(), add);
  }
  return names;
}

// Matches the names in a tool's settings to modules. Copies share one limit on time and memory.
class NameMatcher {
 public:
  explicit NameMatcher(const ConfigFields& config)
      : patterns_(std::make_shared<PatternMatcher>(config.where())) {}

  // As Python's re.match.
  bool begins(std::string_view field, std::string_view regex, Spellings paths) const {
    return std::ranges::any_of(
        paths, [&](const auto& path) { return patterns_->matches(field, regex, path, "(?:", ").*"); });
  }

  // A name is "re:" and a regex, or some segments of the path, in which * stands for anything.
  bool any_names(std::string_view field, const std::vector<std::string>& names, Spellings paths) const {
    std::string dotted;
    for (const std::string& path : paths) dotted += "." + path + ". ";
    return std::ranges::any_of(names, [&](const std::string& name) {
      if (name.starts_with("re:")) return begins(field, name.substr(3), paths);
      if (name.find('*') == std::string::npos) return dotted.find("." + name + ".") != std::string::npos;
      return std::ranges::any_of(paths, [&](const std::string& path) {
        return fnmatch(("*." + name + ".*").c_str(), ("." + path + ".").c_str(), 0) == 0;
      });
    });
  }

 private:
  std::shared_ptr<PatternMatcher> patterns_;
};

QuantisationConfig of_one_format(const ConfigFields& config, Quantisation method,
                                 const WeightFormat& format) {
  const std::vector<std::string> left_out = listed_names(
      config,
      {"llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"});
  return {method, format.packing == kernels::kFp8, [format](Spellings) { return format; },
          [left_out, matcher = NameMatcher(config)](Spellings paths) {
            return matcher.any_names("the list of modules left out", left_out, paths);
          }};
}

WeightFormat integer_format(const ConfigFields& config, const std::string& bits_key, int usual_bits,
                            const std::string& group_key, int usual_group) {
  const int bits = config.count(bits_key, usual_bits);
  if (bits != 4 && bits != 8) config.refuse_field(bits_key, "Troupe reads integers of 4 and of 8 bits");
  const int group = !config.has(group_key)           ? usual_group
                    : config.json()[group_key] == -1 ? 0
                                                     : config.count(group_key);
  if (group % kernels::kSmallestGroup != 0)
    config.refuse_field(group_key, fmt::format("it must be -1 or a multiple of {}", kernels::kSmallestGroup));
  return {.packing = kernels::integers(bits, std::gcd(group, kernels::kLargestGroup)), .stored_group = group};
}

// GPTQ's and AWQ's settings, as far as they are alike.
WeightFormat grouped_integers(const ConfigFields& config) {
  config.require("pack_dtype", "int32");
  return integer_format(config, spelling_in(config, {"bits", "w_bit", "wbits"}), 4,
                        spelling_in(config, {"group_size", "q_group_size"}), 128);
}

WeightFormat gptq_format(const ConfigFields& config) {
  const std::string key = spelling_in(config, {"checkpoint_format", "format"});
  const std::string version = lower_text(config, key, "gptq");
  if (version != "gptq" && version != "gptq_v2") config.refuse_field(key, "Troupe reads gptq and gptq_v2");
  config.require("is_marlin_format", false);
  WeightFormat format = grouped_integers(config);
  format.zeros_less_one = version == "gptq";
  format.reordered = config.flag("desc_act") && !config.flag("static_groups") && format.stored_group > 0;
  return format;
}

WeightFormat awq_format(const ConfigFields& config) {
  for (const char* key : {"version", "format"}) {
    if (lower_text(config, key, "gemm") != "gemm") config.refuse_field(key, "Troupe reads only gemm");
  }
  config.require(spelling_in(config, {"bits", "w_bit", "wbits"}), 4);
  return grouped_integers(config);
}

// `dynamic` gives some modules other settings, or none. The first pattern that matches counts.
QuantisationConfig read_gptq_or_awq(const ConfigFields& config, Quantisation method) {
  const auto format_in = method == Quantisation::gptq ? gptq_format : awq_format;
  const WeightFormat usual = format_in(config);
  std::vector<std::pair<std::string, WeightFormat>> special;
  std::vector<std::string> skipped;
  if (config.has("dynamic")) {
    const ConfigFields dynamic = config.object("dynamic");
    Json common = config.json();
    common.erase("dynamic");
    for (const auto& entry : dynamic.json().items()) {
      const std::string& pattern = entry.key();
      if (pattern.starts_with("-:")) {
        skipped.push_back("re:" + pattern.substr(2));
        continue;
      }
      const ConfigFields changes = dynamic.object(pattern);
      Json merged = common;
      merged.update(changes.json());
      special.emplace_back(pattern.substr(pattern.starts_with("+:") ? 2 : 0),
                           format_in({merged, changes.where()}));
    }
  }

  const NameMatcher matcher(config);
  QuantisationConfig result = of_one_format(config, method, usual);
  result.format_of = [=](Spellings paths) {
    for (const auto& [regex, format] : special) {
      if (matcher.begins("dynamic", regex, paths)) return format;
    }
    return usual;
  };
  result.leaves_out = [=, listed = result.leaves_out,
                       chosen = listed_names(config, {"modules_in_block_to_quantize"})](Spellings paths) {
    return listed(paths) || matcher.any_names("dynamic", skipped, paths) ||
           (!chosen.empty() && !matcher.any_names("modules_in_block_to_quantize", chosen, paths));
  };
  return result;
}

WeightFormat float_scheme(const ConfigFields& weights) {
  weights.require("symmetric", true);
  const int bits = weights.count("num_bits", 8);
  if (bits == 8) {
    if (!weights.has("group_size") || weights.json()["group_size"] != -1) weights.require("group_size", 128);
    weights.require("block_structure", {128, 128});
    return {kernels::kFp8};
  }
  if (bits != 4) weights.refuse_field("num_bits", "Troupe reads floats of 4 and of 8 bits");
  for (const kernels::Packing packing : {kernels::kNvfp4, kernels::kMxfp4}) {
    if (weights.count("group_size") == packing.group) return {packing};
  }
  weights.refuse_field("group_size", "FP4 has groups of 16 (NVFP4) or 32 (MXFP4)");
}

WeightFormat compressed_scheme(const ConfigFields& group, const ConfigFields& config) {
  const ConfigFields weights = group.object("weights");
  const std::string type = lower_text(weights, "type", "int");
  if (type == "float") return float_scheme(weights);
  if (type != "int") weights.refuse_field("type", "Troupe reads int and float");
  if (group.has("input_activations"))
    group.refuse_field("input_activations",
                       "Troupe serves integer weights only with plain activations (W4A16, W8A16)");
  const ConfigFields& named = group.has("format") ? group : config;
  if (lower_text(named, "format", "mixed-precision") != "mixed-precision")
    named.require("format", "pack-quantized");
  const std::string strategy = lower_text(weights, "strategy", "group");
  if (strategy != "group" && strategy != "channel")
    weights.refuse_field("strategy", "Troupe reads integers by group and by channel");

  WeightFormat format = integer_format(weights, "num_bits", 8, "group_size", 0);
  format.symmetric = weights.flag("symmetric", true);
  const Json order = weights.json().value("actorder", Json());
  format.reordered = format.stored_group > 0 && (order == true || order == "group" || order == "dynamic");
  return format;
}

void check_kv_scheme(const ConfigFields& config) {
  if (!config.has("kv_cache_scheme")) return;
  const ConfigFields scheme = config.object("kv_cache_scheme");
  scheme.require("type", "float");
  scheme.require("num_bits", 8);
  scheme.require("symmetric", true);
}

// A module takes the scheme that targets its path, or else that of the first matching regex in alphabetical
// order, or else that of its class.
QuantisationConfig read_compressed_tensors(const ConfigFields& config) {
  config.require("transform_config", Json::object());
  if (config.has("sparsity_config")) config.object("sparsity_config").require("format", "dense");
  check_kv_scheme(config);
  std::map<std::string, WeightFormat> targets;
  const ConfigFields groups =
      config.has("config_groups") ? config.object("config_groups") : ConfigFields(Json::object(), "");
  for (const auto& entry : groups.json().items()) {
    const ConfigFields group = groups.object(entry.key());
    if (!group.has("weights")) continue;
    const WeightFormat format = compressed_scheme(group, config);
    for (const std::string& target : listed_names(group, {"targets"})) targets[target] = format;
    if (!group.has("targets")) targets["Linear"] = format;
  }
  const auto scheme_of = [targets,
                          matcher = NameMatcher(config)](Spellings paths) -> std::optional<WeightFormat> {
    for (const std::string& path : paths) {
      if (targets.contains(path)) return targets.at(path);
    }
    for (const auto& [target, format] : targets) {
      if (target.starts_with("re:") && matcher.begins("targets", target.substr(3), paths)) return format;
    }
    const char* kind = paths.front().find("embed_tokens") == std::string::npos ? "Linear" : "Embedding";
    return targets.contains(kind) ? std::optional(targets.at(kind)) : std::nullopt;
  };

  QuantisationConfig result = of_one_format(config, Quantisation::compressed_tensors, {});
  result.only_fp8 = !targets.empty() && std::ranges::all_of(targets, [](const auto& target) {
    return target.second.packing == kernels::kFp8;
  });
  // Experts may be targeted by the name of their class, which only a lone scheme lets us resolve.
  const WeightFormat lone =
      groups.json().size() == 1 && !targets.empty() ? targets.begin()->second : WeightFormat{};
  result.format_of = [=](Spellings paths) { return scheme_of(paths).value_or(lone); };
  result.leaves_out = [=, listed = result.leaves_out](Spellings paths) {
    return listed(paths) || !scheme_of(paths);
  };
  return result;
}

WeightFormat modelopt_format(const ConfigFields& config) {
  const std::string algorithm = lower_text(config, "quant_algo", "");
  if (algorithm.empty()) return {};
  for (const char* known : {"fp8", "w8a16_fp8", "fp8_per_channel_per_token", "fp8_pb_wo"}) {
    if (algorithm == known) return {kernels::kFp8};
  }
  if (algorithm != "nvfp4" && algorithm != "w4a16_nvfp4")
    config.refuse_field("quant_algo", "of ModelOpt's formats Troupe reads FP8, NVFP4 and mixtures of them");
  config.require("group_size", kernels::kNvfp4.group);
  return {kernels::kNvfp4};
}

QuantisationConfig read_modelopt(const ConfigFields& given) {
  const ConfigFields config = given.has("quantization") ? given.object("quantization") : given;
  if (!config.has("kv_cache_quant_algo") && !config.has("kv_cache_scheme"))
    config.text("quant_algo");  // refuses settings that quantise nothing
  check_kv_scheme(config);
  if (lower_text(config, "kv_cache_quant_algo", "fp8") != "fp8")
    config.refuse_field("kv_cache_quant_algo", "Troupe supports only FP8");
  if (config.has("weight_scale_encoding"))
    config.refuse_field("weight_scale_encoding", "Troupe supports none");
  if (lower_text(config, "quant_algo", "") != "mixed_precision")
    return of_one_format(config, Quantisation::modelopt, modelopt_format(config));

  // A module's format is checked only when it is asked for, since no text passes through some of the modules.
  auto formats = std::make_shared<std::map<std::string, Json>>();
  const ConfigFields layers = config.object("quantized_layers");
  for (const auto& entry : layers.json().items()) (*formats)[entry.key()] = entry.value();
  QuantisationConfig result = of_one_format(config, Quantisation::modelopt, {});
  result.format_of = [formats, where = layers.where()](Spellings paths) {
    const auto path =
        std::ranges::find_if(paths, [&](const std::string& one) { return formats->contains(one); });
    if (path == paths.end()) return WeightFormat{};
    return modelopt_format(ConfigFields(Json{{*path, formats->at(*path)}}, where).object(*path));
  };
  return result;
}

QuantisationConfig read_method(const ConfigFields& config, const std::string& implied) {
  const std::string method =
      config.has("load_in_4bit") ? "bitsandbytes" : lower_text(config, "quant_method", implied);
  if (method == "gptq") return read_gptq_or_awq(config, Quantisation::gptq);
  if (method == "awq") return read_gptq_or_awq(config, Quantisation::awq);
  if (method == "compressed-tensors") return read_compressed_tensors(config);
  if (method.starts_with("modelopt")) return read_modelopt(config);
  if (method == "mxfp4") return of_one_format(config, Quantisation::mxfp4, {kernels::kMxfp4});
  if (method == "bitsandbytes") {
    config.require("load_in_4bit", true);
    if (config.text("bnb_4bit_quant_type") != "nf4")
      config.refuse_field("bnb_4bit_quant_type", "Troupe supports only nf4");
    return of_one_format(config, Quantisation::nf4, {kernels::kNf4});
  }
  if (method != "fp8" && method != "fbgemm_fp8") {
    config.refuse_field(
        "quant_method",
        "Troupe reads gptq, awq, compressed-tensors, modelopt, mxfp4, fp8, fbgemm_fp8 and bitsandbytes");
  }
  config.require("fmt", "e4m3");
  config.require("weight_block_size", {128, 128});
  return of_one_format(config, Quantisation::fp8, {kernels::kFp8});
}

}  // namespace

std::optional<QuantisationConfig> read_quantisation_config(const std::filesystem::path& folder,
                                                           const ConfigFields& file) {
  for (const ConfigFields& holder : {file, file.has("text_config") ? file.object("text_config") : file}) {
    const std::string key = spelling_in(holder, {"quantization_config", "compression_config"});
    if (!holder.has(key)) continue;
    const ConfigFields config = holder.object(key);
    return read_method(config, config.has("quant_algo") ? "modelopt" : "");
  }
  for (const std::string_view name : kQuantisationFiles) {
    if (!exists(folder / name)) continue;
    const ConfigFields config(read_json_object(folder / name, kMaxModelConfigKeys), folder / name);
    QuantisationConfig result = name == "hf_quant_config.json"
                                    ? read_modelopt(config)
                                    : read_method(config, config.has("w_bit") ? "awq" : "gptq");
    result.has_own_file = true;
    return result;
  }
  return std::nullopt;
}

}  // namespace troupe
