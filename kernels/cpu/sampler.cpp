#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/cpu/mapping.h"
#include "kernels/random.h"

namespace troupe::kernels::cpu {
namespace {

using Limits = std::numeric_limits<float>;

// Keeps `top` sorted. Among equals, the lower id comes first.
void find_most_likely(std::span<const float> logits, std::span<TokenLogprob> top) {
  if (top.empty()) return;
  size_t found = 0;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (found == top.size() && logits[token] <= top.back().logprob) continue;
    size_t place = found < top.size() ? found++ : found - 1;
    for (; place > 0 && top[place - 1].logprob < logits[token]; --place) top[place] = top[place - 1];
    top[place] = {static_cast<TokenId>(token), logits[token]};
  }
}

float adjusted(float logit, const TokenAdjustment& history, const Sampling& sampling) {
  logit += history.bias;
  if (history.seen)
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (history.generated > 0)
    logit -= sampling.frequency_penalty * history.generated + sampling.presence_penalty;
  return logit;
}

void adjust(const SampleRow& row, std::span<const TokenAdjustment> adjustments, TokenId input,
            float* logits) {
  TokenAdjustment of_input{input};
  for (const TokenAdjustment& history : adjustments) {
    if (row.count_input && history.token == input) {
      of_input = history;
    } else if (history.token < row.vocab) {
      logits[history.token] = adjusted(logits[history.token], history, row.sampling);
    }
  }
  if (!row.count_input || input >= row.vocab) return;
  of_input.seen = 1;
  ++of_input.generated;
  logits[input] = adjusted(logits[input], of_input, row.sampling);
}

void mask_logits(std::span<const MaskWord> mask, std::span<float> logits) {
  for (size_t token = 0; token < logits.size(); ++token) {
    const bool allowed = (mask[token / 32] >> token % 32 & 1) != 0;
    logits[token] = allowed ? logits[token] : -Limits::infinity();
  }
}

// Takes the weights from `least` to 1, largest first, until their measures add up to `needed`, and returns
// the last one taken. A histogram of their leading bits leaves only one bin to be sorted.
template <class Measure>
float find_cutoff(std::span<const float> weights, float least, double needed, const Measure& measure) {
  constexpr auto bin_of = [](float weight) { return std::bit_cast<uint32_t>(weight) >> 19; };
  std::array<double, bin_of(1.0F) + 1> bins{};
  least = std::max(least, Limits::min());
  for (const float weight : weights) {
    if (weight >= least) bins[bin_of(weight)] += measure(weight);
  }
  size_t last_bin = bins.size() - 1;
  for (; last_bin > 0 && bins[last_bin] < needed; --last_bin) needed -= bins[last_bin];

  std::vector<float> candidates;
  for (const float weight : weights) {
    if (bin_of(weight) == last_bin && weight >= least) candidates.push_back(weight);
  }
  std::sort(candidates.begin(), candidates.end(), std::greater());
  for (const float weight : candidates) {
    needed -= measure(weight);
    if (needed <= 0) return weight;
  }
  return candidates.empty() ? least : candidates.back();
}

// The weight below which the filters drop a token. The most likely token weighs 1.
float least_kept(std::span<const float> weights, double total, const Sampling& sampling) {
  float least = 0;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(weights)) {
    least = find_cutoff(weights, least, sampling.top_k, [](float) { return 1.0; });
    total = 0;
    for (const float weight : weights) {
      if (weight >= least) total += weight;
    }
  }
  if (sampling.top_p < 1) {
    least = find_cutoff(weights, least, sampling.top_p * total, [](float weight) { return weight; });
  }
  return std::max(least, sampling.min_p);
}

// Picks the token with the largest weight / -log(u), which is the rule of kernels/random.h. Since -log(u) >=
// 1 - u, most tokens are ruled out without the logarithm.
TokenId draw(std::span<const float> weights, float least, uint64_t key) {
  TokenId chosen = 0;
  float best = 0;
  for (TokenId token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] < least) continue;
    const float u = sampling_uniform(key, token);
    if (weights[token] <= best * (1 - u)) continue;
    const float score = weights[token] / -std::log(u);
    if (score > best) {
      best = score;
      chosen = token;
    }
  }
  return chosen;
}

// Turns a logit into its log-probability.
struct Distribution {
  float most = 0;
  float factor = 1;
  float log_total = 0;
  std::span<const float> weights;  // if there are any, tokens that weigh less than `least` are filtered out
  float least = 0;

  float logprob(TokenId token, float logit) const {
    const bool kept = weights.empty() || weights[token] >= least;
    return kept ? (logit - most) * factor - log_total : -Limits::infinity();
  }
};

Distribution softmax(const Simd& simd, const float* logits, int width, float* weights) {
  const float most = simd.largest(logits, width);
  return {most, 1, std::log(simd.exponentiate(logits, width, most, 1, weights))};
}

// `weights` may be `logits`. Only a processed row gets the distribution's total.
TokenId choose(const Simd& simd, const SampleRow& row, const float* logits, int width, float* weights,
               Distribution& drawn_from) {
  const float most = simd.largest(logits, width);
  if (row.sampling.temperature == 0 || !std::isfinite(most)) {
    const TokenId first = std::find(logits, logits + row.vocab, most) - logits;
    if (row.processed) drawn_from = softmax(simd, logits, width, weights);
    return first < row.vocab ? first : 0;
  }
  const float factor = std::min(1 / row.sampling.temperature, Limits::max());
  const float total = simd.exponentiate(logits, width, most, factor, weights);
  drawn_from = {most, factor, std::log(total), {weights, weights + row.vocab}};
  if (std::isnan(total)) return 0;
  const float least = drawn_from.least = least_kept(drawn_from.weights, total, row.sampling);
  if (row.processed && least > 0) {
    double kept = 0;
    for (const float weight : drawn_from.weights) kept += weight >= least ? weight : 0;
    drawn_from.log_total = static_cast<float>(std::log(kept));
  }
  return draw(drawn_from.weights, least, sampling_key(row.sampling.seed, row.position));
}

SampleResult describe(const SampleRow& row, TokenId token, std::span<const float> logits,
                      const Distribution& distribution) {
  SampleResult result{{token, -Limits::infinity()}, std::vector<TokenLogprob>(row.top_logprobs)};
  find_most_likely(logits, result.top);
  for (TokenLogprob& entry : result.top) entry.logprob = distribution.logprob(entry.token, entry.logprob);
  if (token >= row.vocab) return result;
  const float own = logits[token];
  result.chosen.logprob = distribution.logprob(token, own);
  if (row.forced >= 0)
    result.rank =
        1 + static_cast<int>(std::ranges::count_if(logits, [own](float each) { return each > own; }));
  return result;
}

}  // namespace

SampleResult sample_row(const Simd& simd, const SampleRow& row, std::span<const TokenAdjustment> adjustments,
                        std::span<const MaskWord> masks, TokenId input, float soft_cap, float* logits) {
  const int width = round_up(row.vocab, kStrip);
  if (soft_cap != 0) simd.soft_cap(logits, width, soft_cap);
  std::fill(logits + row.vocab, logits + width, -Limits::infinity());
  thread_local std::vector<float> scratch;
  if (std::ssize(scratch) < width) scratch.resize(width);

  const Distribution own = softmax(simd, logits, width, scratch.data());
  if (!std::isfinite(own.log_total))
    return {{std::max(row.forced, 0), Limits::quiet_NaN()}, std::vector<TokenLogprob>(row.top_logprobs)};
  const std::span<const float> scored(logits, row.vocab);
  if (row.forced >= 0) return describe(row, row.forced, scored, own);

  // The log-probabilities come from `logits`, so only a processed row is masked and adjusted in place.
  if (!row.processed) std::copy_n(logits, width, scratch.data());
  float* changed = row.processed ? logits : scratch.data();
  if (row.first_mask_word != kNoMask)
    mask_logits(masks.subspan(row.first_mask_word), {changed, changed + row.vocab});
  adjust(row, adjustments, input, changed);
  Distribution drawn_from;
  const TokenId token = choose(simd, row, changed, width, scratch.data(), drawn_from);
  return describe(row, token, scored, row.processed ? drawn_from : own);
}

std::vector<float> classify(const PackView& pack, int site, std::span<const float> state) {
  const SiteChange& head = pack.site(site);
  std::vector<float> scores(head.labels);
  std::vector<std::byte> spare;
  for (size_t label = 0; label < scores.size(); ++label) {
    const auto* weights = pack.read<float>(head.score, label * state.size(), state.size(), spare);
    scores[label] = std::transform_reduce(state.begin(), state.end(), weights, 0.0F);
  }
  return scores;
}

}  // namespace troupe::kernels::cpu
