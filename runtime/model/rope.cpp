#include "runtime/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kOriginalContext = "original_max_position_embeddings";

// Gathers the settings in one object, as transformers 5 does.
ConfigFields rope_parameters(const ConfigFields& config, const Family& family, bool window_layer) {
  const bool local = family.local_rope && window_layer;
  Json parameters = {{"rope_theta", config.number(local ? "rope_local_base_freq" : "rope_theta")},
                     {"partial_rotary_factor", config.number("partial_rotary_factor", 1)},
                     {kOriginalContext, config.count("max_position_embeddings")}};
  if (config.has("rope_parameters") && (family.local_rope || !config.has("rope_scaling"))) {
    const ConfigFields given = config.object("rope_parameters");
    const char* layer_type = window_layer ? "sliding_attention" : "full_attention";
    if (given.has(layer_type)) {
      parameters.update(given.object(layer_type).json());
    } else if (!family.local_rope) {
      parameters.update(given.json());
    } else if (given.has("rope_type") || given.has("rope_theta")) {
      config.refuse_field("rope_parameters",
                          "in this family they belong under full_attention and sliding_attention");
    }
  }
  if (config.has("rope_scaling") && !local) parameters.update(config.object("rope_scaling").json());
  if (config.has(kOriginalContext)) parameters[kOriginalContext] = config.count(kOriginalContext);
  if (!parameters.contains("rope_type")) parameters["rope_type"] = parameters.value("type", Json("default"));
  return {parameters, config.where() + ": RoPE settings"};
}

// Slows each frequency by `factor`, as far as slowed(index), from 0 to 1, says.
void interpolate(std::vector<float>& frequencies, double factor, const auto& slowed) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double share = std::clamp<double>(slowed(i), 0, 1);
    frequencies[i] = static_cast<float>(frequencies[i] * (1 - share + share / factor));
  }
}

void apply_llama3(const ConfigFields& parameters, RopeTable& table) {
  const double low = parameters.number("low_freq_factor");
  const double high = parameters.number("high_freq_factor");
  if (high < low) parameters.refuse_field("high_freq_factor", "it must not be below low_freq_factor");
  const int context = parameters.count(kOriginalContext);
  interpolate(table.frequencies, parameters.above_zero("factor"),
              [&](size_t i) { return (high - context * table.frequencies[i] / kTurn) / (high - low); });
}

void apply_yarn(const ConfigFields& parameters, double factor, RopeTable& table) {
  const auto size = static_cast<double>(2 * table.frequencies.size());
  const auto index_that_turns = [&](double turns) {
    return size * std::log(parameters.count(kOriginalContext) / (turns * kTurn)) /
           (2 * std::log(parameters.number("rope_theta")));
  };
  double first = index_that_turns(parameters.number("beta_fast", 32));
  double last = index_that_turns(parameters.number("beta_slow", 1));
  if (parameters.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, size - 1);
  if (first == last) last += 0.001;
  interpolate(table.frequencies, factor,
              [&](size_t i) { return (static_cast<double>(i) - first) / (last - first); });

  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double some = parameters.number("mscale", 0);
  const double all = parameters.number("mscale_all_dim", 0);
  const double scale = some != 0 && all != 0 ? magnitude(some) / magnitude(all) : magnitude(1);
  table.scale = static_cast<float>(parameters.number("attention_factor", scale));
}

void apply_longrope(const ConfigFields& parameters, double factor, RopeTable& table) {
  const size_t count = table.frequencies.size();
  const std::vector<double> short_factors = parameters.numbers("short_factor", count);
  const std::vector<double> long_factors = parameters.numbers("long_factor", count);
  for (size_t i = 0; i < count; ++i) {
    table.long_frequencies.push_back(static_cast<float>(table.frequencies[i] / long_factors[i]));
    table.frequencies[i] = static_cast<float>(table.frequencies[i] / short_factors[i]);
  }
  const double scale =
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(parameters.count(kOriginalContext)));
  table.scale = static_cast<float>(parameters.number("attention_factor", scale));
}

}  // namespace

RopeSetting read_rope(const ConfigFields& config, const Family& family, int head_size, bool window_layer) {
  const ConfigFields parameters = rope_parameters(config, family, window_layer);
  const double part = parameters.number("partial_rotary_factor", 1);
  const std::string spelling = parameters.text("rope_type");
  const std::string_view type = family.meaning_of(spelling);
  // Proportional RoPE pairs the elements as a whole rotation does, but sets the lower frequencies to zero.
  const bool proportional = type == "proportional";
  if (part != 1 && !family.partial_rope && !proportional)
    parameters.refuse_field("partial_rotary_factor", "this family has none");
  const int size = part > 1 ? 0 : proportional ? head_size : static_cast<int>(head_size * part);
  if (size == 0 || size % 2 != 0) {
    parameters.refuse_field("partial_rotary_factor", "it must leave an even number of a head's elements");
  }

  RopeSetting rope{.context = config.count("max_position_embeddings")};
  const double theta = parameters.above_zero("rope_theta");
  for (int i = 0; i < size; i += 2)
    rope.table.frequencies.push_back(static_cast<float>(std::pow(theta, -1.0 * i / size)));

  const int original_context = parameters.count(kOriginalContext);
  const double factor =
      parameters.has("factor") ? parameters.above_zero("factor") : 1.0 * rope.context / original_context;
  if (proportional) {
    std::vector<float>& frequencies = rope.table.frequencies;
    std::fill(frequencies.begin() + static_cast<int>(head_size * part / 2), frequencies.end(), 0.0F);
    interpolate(frequencies, parameters.has("factor") ? factor : 1, [](size_t) { return 1.0; });
  } else if (type == "linear") {
    interpolate(rope.table.frequencies, parameters.above_zero("factor"), [](size_t) { return 1.0; });
    // As in vLLM. Only Gemma 3's config gives the context after this scaling.
    if (!family.local_rope)
      rope.context = static_cast<int>(std::clamp<double>(rope.context * factor, rope.context, 1 << 24));
  } else if (type == "llama3") {
    apply_llama3(parameters, rope.table);
  } else if (type == "yarn") {
    apply_yarn(parameters, factor, rope.table);
    rope.context = static_cast<int>(std::clamp<double>(original_context * factor, rope.context, 1 << 24));
  } else if (type == "longrope") {
    apply_longrope(parameters, factor, rope.table);
    rope.long_after = original_context;
  } else if (type != "default" && type != "dynamic") {  // "dynamic" acts only past the context that we serve
    parameters.refuse_field("rope_type",
                            "Troupe knows default, linear, dynamic, llama3, yarn, longrope and proportional");
  }
  if (family.query_growth) {
    rope.table.query_growth = static_cast<float>(parameters.number("llama_4_scaling_beta"));
    rope.table.growth_period = original_context;
  }
  if (rope.table.long_frequencies.empty()) rope.table.long_frequencies = rope.table.frequencies;
  return rope;
}

}  // namespace troupe
