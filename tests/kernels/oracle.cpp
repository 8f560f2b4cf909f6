#include "tests/kernels/oracle.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/random.h"

namespace troupe::kernels::conformance {
namespace {

double dot(const float* weights, const Values& x) {
  return std::inner_product(x.begin(), x.end(), weights, 0.0);
}

double error_of_rounded_weights(const float* weights, const Values& x) {
  double error = 0;
  for (size_t i = 0; i < x.size(); ++i) error += (to_float(to_bf16(weights[i])) - weights[i]) * x[i];
  return error;
}

double capped(double x, double cap) { return cap == 0 ? x : cap * std::tanh(x / cap); }

Values sum(Values x, const Values& y) {
  for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
  return x;
}

Values rounded_if(bool condition, Values x) {
  for (double& value : x) value = condition ? to_float(to_bf16(value)) : value;
  return x;
}

// Reads one sequence, a token at a time.
class Oracle {
 public:
  Oracle(const PlainModel& model, const Sequence& sequence, Rounding rounding)
      : model_(model), spec_(model.spec), sequence_(sequence), rounding_(rounding), layers_(spec_.layers) {}

  Values logits_after(int position) {
    Values x = embed(kEmbeddingSite, sequence_.tokens[position], spec_.embedding_scale);
    if (spec_.learned_positions) x = stored(sum(x, embed(kPositionsSite, position, 1)));
    for (int layer = 0; layer < spec_.layers; ++layer) {
      x = stored(sum(x, attention_branch(layer, position, x)));
      x = stored(sum(x, mlp_branch(layer, x)));
    }
    Values logits = linear(kHeadSite, norm(kFinalNormSite, x));
    for (double& logit : logits) logit = capped(logit, spec_.logit_cap);
    return logits;
  }

 private:
  using Heads = std::vector<Values>;

  struct History {
    std::vector<Heads> keys;
    std::vector<Heads> values;
  };

  Values stored(const Values& x) const { return rounded_if(rounding_ == Rounding::activations, x); }

  const PlainChange& change_at(int site) const {
    static const PlainChange kNone;
    return sequence_.adapter ? sequence_.adapter->changes[site] : kNone;
  }

  const float* row_of(int site, int id) const {
    const PlainChange& change = change_at(site);
    const auto found = std::find(change.row_ids.begin(), change.row_ids.end(), id);
    return found == change.row_ids.end() ? model_.modules[site].weight[id]
                                         : change.rows[found - change.row_ids.begin()];
  }

  Values changed(const PlainChange& change, Values y, const Values& shrunk) const {
    for (size_t i = 0; i < y.size(); ++i) {
      if (!shrunk.empty()) y[i] += change.scale * dot(change.up[i], shrunk);
      if (!change.gain.empty()) y[i] *= change.gain[i];
      if (!change.shift.empty()) y[i] += change.shift[i];
    }
    return y;
  }

  Values embed(int site, int id, double scale) const {
    const PlainChange& change = change_at(site);
    Values column(change.down.rows);
    for (size_t r = 0; r < column.size(); ++r) column[r] = change.down[r][id];
    Values y = changed(change, Values(row_of(site, id), row_of(site, id) + spec_.hidden), column);
    for (double& value : y) value *= scale;
    return stored(y);
  }

  Values linear(int site, const Values& x) const {
    const PlainModule& module = model_.modules[site];
    const PlainChange& change = change_at(site);
    Values y(site == kHeadSite && sequence_.adapter ? sequence_.adapter->vocab : module.weight.rows);
    for (size_t i = 0; i < y.size(); ++i)
      y[i] = dot(row_of(site, i), x) + (i < module.bias.size() ? module.bias[i] : 0);
    // Some instruction sets hold NF4's values as integers.
    const bool rounds_table = spec_.packing == kNf4 && rounding_ != Rounding::nothing;
    if (module.packed && (rounding_ == Rounding::activations || rounds_table)) {
      for (size_t i = 0; i < y.size(); ++i) y[i] += error_of_rounded_weights(module.weight[i], x);
    }
    Values shrunk(change.down.rows);
    for (size_t r = 0; r < shrunk.size(); ++r) shrunk[r] = dot(change.down[r], x);
    return stored(changed(change, stored(y), stored(shrunk)));
  }

  Values norm(int site, Values x) const {
    const PlainModule& module = model_.modules[site];
    const PlainChange& change = change_at(site);
    const std::vector<float>& weight = change.gain.empty() ? module.weight.values : change.gain;
    const std::vector<float>& bias = change.shift.empty() ? module.bias : change.shift;
    const double mean = spec_.norm == NormKind::layer ? std::reduce(x.begin(), x.end()) / x.size() : 0;
    for (double& value : x) value -= mean;
    const double deviation =
        std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size() + kEpsilon);
    for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / deviation * weight[i] + (bias.empty() ? 0 : bias[i]);
    return stored(x);
  }

  Heads split(const Values& x) const {
    Heads heads;
    for (auto at = x.begin(); at != x.end(); at += spec_.head_size)
      heads.emplace_back(at, at + spec_.head_size);
    return heads;
  }

  Values positioned(Values head, int norm_site, int position) const {
    if (spec_.head_norms) head = norm(norm_site, head);
    if (spec_.learned_positions) return head;
    const std::vector<float> frequencies = model_.frequencies(sequence_.long_rope);
    for (size_t i = 0, half = frequencies.size(); i < half; ++i) {
      const double angle = position * frequencies[i];
      const double x = head[i];
      const double y = head[half + i];
      head[i] = (x * std::cos(angle) - y * std::sin(angle)) * spec_.rope_scale;
      head[half + i] = (y * std::cos(angle) + x * std::sin(angle)) * spec_.rope_scale;
    }
    return stored(head);
  }

  Values attend(const Values& query, const History& history, int kv_head, int window) const {
    const int end = history.keys.size();
    const int begin = window ? std::max(0, end - window) : 0;
    Values scores;
    for (int position = begin; position < end; ++position) {
      const double score =
          std::inner_product(query.begin(), query.end(), history.keys[position][kv_head].begin(), 0.0);
      scores.push_back(capped(score * model_.attention_scale(), spec_.attention_cap));
    }
    scores = log_softmax(scores);
    Values mixed(spec_.head_size);
    for (int position = begin; position < end; ++position) {
      const double weight = std::exp(scores[position - begin]);
      for (size_t i = 0; i < mixed.size(); ++i) mixed[i] += weight * history.values[position][kv_head][i];
    }
    return stored(mixed);
  }

  Heads cached(Heads heads, bool values) const {
    for (int head = 0; rounding_ != Rounding::nothing && head < spec_.kv_heads; ++head) {
      const double scale = model_.kv_scale(head, values);
      for (double& value : heads[head]) {
        value = spec_.kv_type == KvType::fp8 ? fp8_to_float(to_fp8(value / scale)) * scale
                                             : to_float(to_bf16(value));
      }
    }
    return heads;
  }

  Values attention_branch(int layer, int position, const Values& residual) {
    const auto site = [layer](InLayer module) { return site_of(layer, module); };
    const Values x = norm(site(InLayer::norm), residual);
    History& history = layers_[layer];
    history.values.push_back(cached(split(linear(site(InLayer::v), x)), true));
    Heads keys = split(linear(site(InLayer::k), x));
    for (Values& key : keys) key = positioned(key, site(InLayer::k_norm), position);
    history.keys.push_back(cached(keys, false));

    const Heads queries = split(linear(site(InLayer::q), x));
    Values mixed;
    for (int head = 0; head < spec_.heads; ++head) {
      const Values part = attend(positioned(queries[head], site(InLayer::q_norm), position), history,
                                 head / (spec_.heads / spec_.kv_heads), layer == 0 ? spec_.window : 0);
      mixed.insert(mixed.end(), part.begin(), part.end());
    }
    const Values y = linear(site(InLayer::o), mixed);
    return spec_.post_norms ? norm(site(InLayer::post_norm), y) : y;
  }

  Values mlp_branch(int layer, const Values& residual) const {
    const Values x = norm(site_of(layer, InLayer::mlp_norm), residual);
    Values inner = linear(site_of(layer, InLayer::gate), x);
    const Values up = spec_.gated ? linear(site_of(layer, InLayer::up), x) : Values(inner.size(), 1);
    for (size_t i = 0; i < inner.size(); ++i) inner[i] = activated(spec_.activation, inner[i]) * up[i];
    return linear(site_of(layer, InLayer::down), stored(inner));
  }

  const PlainModel& model_;
  const ModelSpec& spec_;
  const Sequence& sequence_;
  Rounding rounding_;
  std::vector<History> layers_;
};

void drop_below(Values& chances, double least) {
  for (double& chance : chances) chance = chance < least ? 0 : chance;
  const double total = std::reduce(chances.begin(), chances.end());
  for (double& chance : chances) chance /= total;
}

Values descending(Values values) {
  std::sort(values.rbegin(), values.rend());
  return values;
}

}  // namespace

std::vector<Values> oracle_logits(const PlainModel& model, const Sequence& sequence, Rounding rounding) {
  Oracle oracle(model, sequence, rounding);
  std::vector<Values> logits(sequence.tokens.size());
  for (size_t position = 0; position < logits.size(); ++position)
    logits[position] = oracle.logits_after(position);
  return logits;
}

double activated(Activation function, double x) {
  if (function == Activation::silu) return x / (1 + std::exp(-x));
  if (function == Activation::gelu) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

Values log_softmax(Values logits) {
  const double most = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - most);
  for (double& logit : logits) logit -= most + std::log(total);
  return logits;
}

Values oracle_distribution(Values logits, const Sampling& sampling,
                           const std::vector<TokenAdjustment>& history) {
  for (const TokenAdjustment& entry : history) {
    double& logit = logits[entry.token];
    logit += entry.bias;
    if (entry.seen) logit *= logit > 0 ? 1.0 / sampling.repetition_penalty : sampling.repetition_penalty;
    logit -=
        entry.generated * sampling.frequency_penalty + (entry.generated > 0 ? sampling.presence_penalty : 0);
  }
  if (sampling.temperature == 0) {
    Values certain(logits.size());
    certain[std::max_element(logits.begin(), logits.end()) - logits.begin()] = 1;
    return certain;
  }
  for (double& logit : logits) logit /= sampling.temperature;
  Values chances = log_softmax(logits);
  for (double& chance : chances) chance = std::exp(chance);

  if (sampling.top_k > 0 && sampling.top_k < std::ssize(chances))
    drop_below(chances, descending(chances)[sampling.top_k - 1]);
  if (sampling.top_p < 1) {
    const Values sorted = descending(chances);
    size_t last = 0;
    for (double mass = sorted[0]; mass < sampling.top_p; mass += sorted[last]) ++last;
    drop_below(chances, sorted[last]);
  }
  drop_below(chances, sampling.min_p * descending(chances)[0]);
  return chances;
}

Draw oracle_draw(const Values& distribution, uint64_t seed, int position) {
  Values scores(distribution.size());
  for (size_t token = 0; token < scores.size(); ++token) {
    const double u = sampling_uniform(sampling_key(seed, position), token);
    scores[token] = std::log(distribution[token]) - std::log(-std::log(u));
  }
  const auto best = std::max_element(scores.begin(), scores.end());
  const Draw draw{static_cast<TokenId>(best - scores.begin()), *best};
  scores.erase(best);
  return {draw.token, draw.margin - *std::max_element(scores.begin(), scores.end())};
}

}  // namespace troupe::kernels::conformance
