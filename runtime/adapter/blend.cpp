#include "runtime/adapter/blend.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <numeric>

#include "kernels/random.h"
#include "runtime/adapter/changes.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/common/letter_case.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

constexpr double kMaxBlendWeight = 1e6;

// A name's index is the value of its enumerator.
constexpr std::string_view kStrategyNames[] = {"linear", "ties", "dare_linear", "dare_ties", "cat"};
constexpr std::string_view kMajoritySignNames[] = {"total", "frequency"};

size_t index_of_name(std::span<const std::string_view> names, std::string_view name, const char* field) {
  const auto found = std::ranges::find(names, ascii_lower(name));
  if (found != names.end()) return found - names.begin();
  throw Error(ErrorKind::invalid,
              fmt::format("{} is '{:.50}'; it must be one of {}", field, name, fmt::join(names, ", ")),
              field);
}

std::string_view bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

void keep_largest(std::vector<float>& values, double density) {
  std::vector<size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  const auto cut = order.begin() + static_cast<ptrdiff_t>(density * values.size());
  // Equal sizes go by position, so that the result is the same everywhere.
  std::ranges::nth_element(order, cut, {}, [&](size_t i) { return std::pair(-std::abs(values[i]), i); });
  std::for_each(cut, order.end(), [&](size_t i) { values[i] = 0; });
}

// The values seed their own draw, so a part is thinned alike in every blend and on every node.
void keep_at_random(std::vector<float>& values, double density) {
  uint64_t key = 0;
  std::memcpy(&key, sha256(bytes_of(values)).data(), sizeof key);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = kernels::sampling_uniform(key + i, 0) < density ? values[i] / static_cast<float>(density) : 0;
  }
}

struct WeightedMatrix {
  std::vector<float> values;
  float weight = 0;
};

std::vector<float> merge_matrices(std::vector<WeightedMatrix> parts, const BlendOptions& options) {
  using enum BlendStrategy;
  for (WeightedMatrix& part : parts) {
    if (options.strategy == linear || options.density >= 1) break;
    (options.strategy == ties ? keep_largest : keep_at_random)(part.values, options.density);
  }
  const bool elects_sign = options.strategy == ties || options.strategy == dare_ties;
  const auto sign = [](float value) { return static_cast<float>((value > 0) - (value < 0)); };
  std::vector<float> merged(parts[0].values.size());
  for (size_t i = 0; i < merged.size(); ++i) {
    float vote = 0;
    for (const auto& part : parts) {
      vote += options.majority_sign == MajoritySign::total ? part.values[i] : sign(part.values[i]);
    }
    int voters = 0;
    for (const auto& [values, weight] : parts) {
      if (elects_sign && sign(values[i]) != (vote >= 0 ? 1 : -1)) continue;
      merged[i] += weight * values[i];
      ++voters;
    }
    if (elects_sign && voters > 0) merged[i] /= static_cast<float>(voters);
  }
  return merged;
}

// One part's change to a module.
struct BlendTerm {
  ModuleChange change;
  double factor = 0;  // the part's weight times its scale
};

// A module's blended update, whose scale is 1.
struct BlendedUpdate {
  int rank = 0;
  std::vector<float> down;
  std::vector<float> up;
};

BlendedUpdate concatenate(const std::vector<BlendTerm>& terms, size_t outputs) {
  BlendedUpdate update;
  for (const BlendTerm& term : terms) update.rank += term.change.rank;
  update.up.resize(outputs * update.rank);
  size_t first = 0;
  for (const auto& [change, factor] : terms) {
    for (const float value : change.down->second.floats()) update.down.push_back(value * factor);
    for (size_t output = 0; output < outputs; ++output) {
      change.up->second.read(output * change.rank,
                             std::span(&update.up[output * update.rank + first], change.rank));
    }
    first += change.rank;
  }
  return update;
}

// PEFT merges the lora_As and the lora_Bs separately. Each gets the square root of its part's factor, and
// lora_A the factor's sign.
BlendedUpdate merge(const std::vector<BlendTerm>& terms, const BlendOptions& options) {
  const ModuleChange& first = terms[0].change;
  std::vector<WeightedMatrix> downs;
  std::vector<WeightedMatrix> ups;
  for (const auto& [change, factor] : terms) {
    if (change.rank != first.rank) {
      refuse("the parts of the blend have ranks {} and {} at {}; only the strategy cat takes different ranks",
             first.rank, change.rank, first.path);
    }
    const auto root = static_cast<float>(std::sqrt(std::abs(factor)));
    downs.push_back({change.down->second.floats(), factor < 0 ? -root : root});
    ups.push_back({change.up->second.floats(), root});
  }
  return {first.rank, merge_matrices(std::move(downs), options), merge_matrices(std::move(ups), options)};
}

class Blender {
 public:
  explicit Blender(const Architecture& architecture) : model_(architecture) {}

  void add(const BlendPart& part, size_t number) {
    if (!(std::abs(part.weight) <= kMaxBlendWeight)) {
      refuse("part {} of the blend has weight {}; it must lie within ±{}", number, part.weight,
             kMaxBlendWeight);
    }
    const AdapterChanges changes = resolve_changes(part.content, model_);
    if (changes.score) refuse("part {} of the blend is a classifier, which can't be blended", number);
    if (number > 1 && (changes.vocab != vocab_ || changes.config.invocation != invocation_)) {
      refuse("part {} of the blend differs from the first in its vocabulary or alora_invocation_tokens",
             number);
    }
    vocab_ = changes.vocab;
    invocation_ = changes.config.invocation;
    for (const auto& [site, change] : changes.sites) {
      if (change.experts)
        refuse("part {} of the blend updates {}, but experts can't be blended", number, change.path);
      const bool table = model_.modules[site].kind != ModuleKind::norm && !change.own_weight;
      for (const KeyedTensor tensor :
           {change.magnitude, change.bias, change.token_rows, table ? nullptr : change.weight}) {
        if (!tensor) continue;
        refuse("part {} of the blend has tensor {}, but only low-rank updates can be blended", number,
               tensor->first);
      }
      if (change.down && site == model_.head && model_.tied_head && changes.config.ensure_weight_tying) {
        refuse("part {} of the blend has ensure_weight_tying, which a blend can't keep", number);
      }
      if (change.weight) add_table(site, change.weight, number);
      if (change.down) terms_[site].push_back({change, part.weight * change.scale});
      has_bias_ = has_bias_ || change.up_bias;
    }
    if (text_files_.empty()) text_files_ = part.content.text_files();
  }

  AdapterContent finish(const BlendOptions& options) {
    if (terms_.empty()) refuse("no part of the blend has a low-rank update");
    Json config = {{"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"lora_bias", has_bias_}};
    if (!invocation_.empty()) config["alora_invocation_tokens"] = invocation_;
    for (const auto& [site, terms] : terms_) {
      const Module& module = model_.modules[site];
      const auto [inputs, outputs, rows] = module_size(module, vocab_);
      BlendedUpdate update =
          options.strategy == BlendStrategy::cat ? concatenate(terms, outputs) : merge(terms, options);
      const bool lookup = is_embedding(module);
      put(site, lookup ? "lora_embedding_A" : "lora_A.weight", {update.rank, inputs}, std::move(update.down));
      put(site, lookup ? "lora_embedding_B" : "lora_B.weight", {outputs, update.rank}, std::move(update.up));
      if (has_bias_ && !lookup) put(site, "lora_B.bias", {outputs}, sum_biases(terms, outputs));

      config["target_modules"].push_back(module.path);
      if (!config.contains("r")) config.update({{"r", update.rank}, {"lora_alpha", update.rank}});
      if (config["r"] == update.rank) continue;
      for (const char* field : {"rank_pattern", "alpha_pattern"})
        config[field]["^" + module.path] = update.rank;
    }
    return {config.dump(), tensors_, text_files_};
  }

 private:
  // With an update to an embedding or a head, PEFT also saves the table itself, usually unchanged.
  void add_table(int site, KeyedTensor table, size_t number) {
    const TensorView& kept = tensors_.emplace(key_of(site, "base_layer.weight"), table->second).first->second;
    if (kept.bytes != table->second.bytes && kept.floats() != table->second.floats()) {
      refuse("part {} of the blend has another {} than an earlier part", number, table->first);
    }
  }

  static std::vector<float> sum_biases(const std::vector<BlendTerm>& terms, size_t outputs) {
    std::vector<float> sum(outputs);
    for (const auto& [change, factor] : terms) {
      if (!change.up_bias) continue;
      const std::vector<float> bias = change.up_bias->second.floats();
      for (size_t i = 0; i < outputs; ++i) sum[i] += factor * bias[i];
    }
    return sum;
  }

  std::string key_of(int site, std::string_view ending) const {
    return fmt::format("base_model.model.{}.{}", model_.modules[site].path, ending);
  }
  void put(int site, std::string_view ending, std::vector<int64_t> shape, std::vector<float> values) {
    tensors_[key_of(site, ending)] = {DType::f32, std::move(shape),
                                      bytes_of(buffers_.emplace_back(std::move(values)))};
  }

  const Architecture& model_;
  int vocab_ = 0;
  std::vector<kernels::TokenId> invocation_;
  bool has_bias_ = false;
  std::map<int, std::vector<BlendTerm>> terms_;
  NamedFiles text_files_;
  std::list<std::vector<float>> buffers_;
  NamedTensors tensors_;
};

}  // namespace

BlendStrategy parse_blend_strategy(std::string_view name) {
  return static_cast<BlendStrategy>(index_of_name(kStrategyNames, name, "merge_strategy"));
}

MajoritySign parse_majority_sign(std::string_view name) {
  return static_cast<MajoritySign>(index_of_name(kMajoritySignNames, name, "majority_sign_method"));
}

AdapterContent blend_adapters(std::span<const BlendPart> parts, const BlendOptions& options,
                              const Architecture& architecture) {
  if (parts.empty() || parts.size() > kMaxBlendParts) {
    refuse("a blend has from 1 to {} parts, not {}", kMaxBlendParts, parts.size());
  }
  const bool prunes = options.strategy != BlendStrategy::linear && options.strategy != BlendStrategy::cat;
  if (prunes && !(options.density > 0 && options.density <= 1)) {
    refuse("a blend's density must be above 0 and at most 1, not {}", options.density);
  }
  Blender blender(architecture);
  for (size_t i = 0; i < parts.size(); ++i) blender.add(parts[i], i + 1);
  // PEFT only scales a lone part, whatever the strategy.
  AdapterContent blend = blender.finish(parts.size() == 1 ? BlendOptions{} : options);
  resolve_changes(blend, architecture);  // its values may have overflowed
  return blend;
}

}  // namespace troupe
