#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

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

// The rule of sampling_uniform, as the largest weight / -log(u). As -log(u) >= 1 - u, few need the log.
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

// Overwrites `logits`.
TokenId choose(const Simd& simd, const SampleRow& row, float* logits, int width) {
  const float most = simd.largest(logits, width);
  if (row.sampling.temperature > 0 && std::isfinite(most)) {
    const float factor = std::min(1 / row.sampling.temperature, Limits::max());
    const float total = simd.exponentiate(logits, width, most, factor, logits);
    if (std::isnan(total)) return 0;
    const std::span<const float> weights(logits, row.vocab);
    return draw(weights, least_kept(weights, total, row.sampling),
                sampling_key(row.sampling.seed, row.position));
  }
  const TokenId first = std::find(logits, logits + row.vocab, most) - logits;
  return first < row.vocab ? first : 0;
}

}  // namespace

SampleResult sample_row(const Simd& simd, const SampleRow& row, std::span<const TokenAdjustment> adjustments,
                        std::span<const MaskWord> masks, TokenId input, float soft_cap, float* logits) {
  const int width = round_up(row.vocab, kStrip);
  if (soft_cap != 0) simd.soft_cap(logits, width, soft_cap);
  std::fill(logits + row.vocab, logits + width, -Limits::infinity());
  thread_local std::vector<float> scratch;
  if (std::ssize(scratch) < width) scratch.resize(width);

  const float most = simd.largest(logits, width);
  const float log_total = std::log(simd.exponentiate(logits, width, most, 1, scratch.data()));
  SampleResult result{};
  if (!std::isfinite(log_total)) {
    result.chosen = {std::max(row.forced, 0), Limits::quiet_NaN()};
    return result;
  }

  const std::span top(result.top.data(), row.top_logprobs);
  std::fill(top.begin(), top.end(), TokenLogprob{0, -Limits::infinity()});
  find_most_likely({logits, logits + row.vocab}, top);
  for (TokenLogprob& entry : top) entry.logprob = entry.logprob - most - log_total;

  TokenId token = row.forced;
  if (token < 0) {
    std::copy_n(logits, width, scratch.data());
    if (row.first_mask_word != kNoMask)
      mask_logits(masks.subspan(row.first_mask_word), std::span(scratch).first(row.vocab));
    adjust(row, adjustments, input, scratch.data());
    token = choose(simd, row, scratch.data(), width);
  }
  result.chosen = {token, token < row.vocab ? logits[token] - most - log_total : -Limits::infinity()};
  return result;
}

}  // namespace troupe::kernels::cpu
