// Log-probabilities and sampling. A block makes a few passes over one row of logits, with no sort and no
// atomics. As the filters rule tokens out, the passes stop reading them.

#include <cfloat>
#include <climits>

#include "kernels/cuda/changes.cuh"
#include "kernels/random.h"

namespace troupe::kernels::cuda {
namespace {

constexpr int kSampleThreads = 1024;
constexpr int kLoadsAtOnce = 4;
// The noise of kernels/random.h spans less than this, so a token further behind the best can't win.
constexpr float kNoiseRange = 20;

struct Candidate {
  float value;
  int id;
};

__device__ Candidate no_candidate() { return {-INFINITY, INT_MAX}; }

__device__ bool precedes(const Candidate& a, const Candidate& b) {
  return a.value > b.value || (a.value == b.value && a.id < b.id);
}

struct Better {
  __device__ Candidate operator()(const Candidate& a, const Candidate& b) const {
    return precedes(b, a) ? b : a;
  }
};

__device__ Candidate best_of_block(const Candidate& own) {
  return block_reduce(own, no_candidate(), Better{});
}

// A row's logits, cut at a pivot.
struct Cut {
  float weight_above;  // "above" includes the pivot
  float lowest_above;
  float highest_below;
};

struct JoinCuts {
  __device__ Cut operator()(const Cut& a, const Cut& b) const {
    return {a.weight_above + b.weight_above, fminf(a.lowest_above, b.lowest_above),
            fmaxf(a.highest_below, b.highest_below)};
  }
};

// One row. A thread has the same tokens in every pass, and takes four of them in each turn of its loop. The
// whole block calls cut and keep_highest together.
struct Logits {
  float* values;
  int vocab;
  // Bit i is clear once all of this thread's turns i, i + 32 and so on are known to lie below a filter.
  uint32_t live = ~0U;

  // Visits the tokens of this thread's live turns. `visit` also gets the turn's bit.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int stride = 4 * thread_count();
#pragma unroll 1
    for (int turn = 0; turn * stride < vocab; turn += kLoadsAtOnce) {
      const auto first = [&](int i) { return (turn + i) * stride + 4 * thread_index(); };
      const auto bit = [&](int i) { return 1U << (turn % 32 + i); };
      const auto wanted = [&](int i) { return (live & bit(i)) != 0 && first(i) < vocab; };
      Columns<4> fours[kLoadsAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (wanted(i)) fours[i] = load<Columns<4>>(values + first(i));
      }
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (!wanted(i)) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) visit(first(i) + j, fours[i].at[j], bit(i));
      }
    }
  }

  template <class Change>
  __device__ void update(Change change) const {
    for (int first = 4 * thread_index(); first < vocab; first += 4 * thread_count()) {
      auto four = load<Columns<4>>(values + first);
      change(first, four);
      store(values + first, four);
    }
  }

  // Fills the last turn with tokens that can't be chosen, so that no pass need check each id.
  __device__ void pad() const {
    if (thread_index() != vocab / 4 % thread_count()) return;
    for (int id = vocab; id % 4 != 0; ++id) values[id] = -INFINITY;
  }

  __device__ Candidate own_best_after(const Candidate& previous) const {
    Candidate best = no_candidate();
    for_each([&](int id, float value, uint32_t) {
      if (precedes(previous, {value, id})) best = Better{}(best, {value, id});
    });
    return best;
  }

  __device__ Candidate own_best() const {
    Candidate best{-INFINITY, 4 * thread_index()};
    for_each([&](int id, float value, uint32_t) {
      if (value > best.value) best = {value, id};
    });
    return best;
  }

  // If the tokens from `pivot` up weigh `needed`, the filter ends among them, and the rest are dropped.
  template <class Weigh>
  __device__ Cut cut(float pivot, float needed, Weigh weigh) {
    const Cut nothing{0, INFINITY, -INFINITY};
    Cut own = nothing;
    uint32_t above = 0;
    for_each([&](int, float value, uint32_t bit) {
      own = JoinCuts{}(own, value >= pivot ? Cut{weigh(value), value, -INFINITY} : Cut{0, INFINITY, value});
      above |= value >= pivot ? bit : 0;
    });
    const Cut whole = block_reduce(own, nothing, JoinCuts{});
    if (whole.weight_above >= needed) live = above;
    return whole;
  }

  // Returns the highest logit from which on the tokens weigh `needed`, or else `low`. Each pass halves the
  // range and then shrinks it to the logits within it. About a dozen are enough, and only the first few read
  // much.
  template <class Weigh>
  __device__ float keep_highest(float needed, float low, float high, Weigh weigh) {
    while (low < high) {
      const float middle = low / 2 + high / 2;
      const Cut parts = cut(middle > low && middle < high ? middle : high, needed, weigh);
      if (parts.weight_above >= needed) {
        low = parts.lowest_above;
      } else {
        high = parts.highest_below;
      }
    }
    return low;
  }

  // Returns the lowest logit that top-k keeps.
  __device__ float keep_top_k(int count, float highest) {
    if (count <= 0 || count >= vocab) return -FLT_MAX;
    return keep_highest(static_cast<float>(count), -FLT_MAX, highest, [](float) { return 1.0F; });
  }
};

__device__ Logits logits_of_block(const SampleArgs& args) {
  return {args.logits + size_t{blockIdx.x} * args.stride, args.samples[blockIdx.x].row.vocab};
}

__device__ void add_bias_gain_and_shift(const SampleArgs& args, const Logits& logits) {
  const int pack = args.samples[blockIdx.x].pack;
  if (args.bias == nullptr && !may_change(args.step, pack, args.site, kGainOrShift)) return;
  logits.update([&](int first, Columns<4>& four) {
    // Vectors are padded with zeros.
    if (args.bias != nullptr && first < args.base_vocab) four += load<Columns<4>>(args.bias + first);
    apply_gain_and_shift(args.step, pack, args.site, first, four);
  });
}

__global__ __launch_bounds__(kSampleThreads) void finish_logits_kernel(
    const __grid_constant__ SampleArgs args) {
  add_bias_gain_and_shift(args, logits_of_block(args));
}

__device__ float adjusted(float logit, const TokenAdjustment& adjustment, const Sampling& sampling) {
  logit += adjustment.bias;
  if (adjustment.seen != 0) {
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  }
  if (adjustment.generated > 0) {
    logit -=
        sampling.frequency_penalty * static_cast<float>(adjustment.generated) + sampling.presence_penalty;
  }
  return logit;
}

// `best` is the highest logit.
__device__ TokenId draw(Logits logits, const SampleRow& row, const Candidate& best) {
  const Sampling& sampling = row.sampling;
  if (sampling.temperature == 0 || !(fabsf(best.value) < INFINITY)) return best.id;
  const float sharpness = fminf(1 / sampling.temperature, FLT_MAX);
  const auto scaled = [&](float value) { return (value - best.value) * sharpness; };
  const auto probability = [&](float value) { return fast_exp(scaled(value)); };

  float lowest = logits.keep_top_k(sampling.top_k, best.value);
  const float needed =
      sampling.top_p < 1 ? sampling.top_p * logits.cut(lowest, 0, probability).weight_above : 0;
  const float least = sampling.min_p > 0 ? fmaxf(logf(sampling.min_p), -kNoiseRange) : -kNoiseRange;
  const uint64_t key = sampling_key(sampling.seed, row.position);

  // This avoids searching for top-p's threshold. A token's noise is fixed, so if the winner among all tokens
  // is one that top-p keeps, it is also the winner among the kept ones. That happens with chance top_p.
  // Otherwise the draw is repeated among the tokens that are likelier than the winner.
  while (true) {
    Candidate own{-logf(-logf(sampling_uniform(key, best.id))), best.id};
    logits.for_each([&](int id, float value, uint32_t) {
      if (!(value >= lowest && scaled(value) >= least)) return;
      // As -log(u) >= 1 - u, few tokens need the logarithms. The margin is far more than any rounding.
      const float u = sampling_uniform(key, id);
      if (fast_exp(scaled(value) - own.value) < 0.99F * (1 - u)) return;
      own = Better{}(own, {scaled(value) - logf(-logf(u)), id});
    });
    const TokenId winner = best_of_block(own).id;
    if (!(sampling.top_p < 1)) return winner;
    const float value = logits.values[winner];
    const Cut likelier = logits.cut(nextafterf(value, INFINITY), needed, probability);
    if (likelier.weight_above < needed || value == best.value) return winner;
    lowest = likelier.lowest_above;
  }
}

// Draws from the adjusted logits, and then, unless the row is processed, puts the model's own back. `best` is
// the highest of those.
__device__ TokenId adjust_and_draw(const SampleArgs& args, const Logits& logits, const SampleRow& row,
                                   Candidate best) {
  TokenAdjustment* adjustments = args.adjustments + row.first_adjustment;
  const TokenId input = row.count_input ? args.step.tokens[row.token].token : kNone;
  const bool adjusts = row.adjustment_count > 0 || row.count_input;
  bool unlisted = false;
  float input_logit = 0;
  if (adjusts) {
    block_barrier();
    float listed = 0;
    for (int i = thread_index(); i < row.adjustment_count; i += thread_count()) {
      TokenAdjustment adjustment = adjustments[i];
      if (adjustment.token >= logits.vocab) continue;
      if (adjustment.token == input) {
        adjustment.seen = 1;
        ++adjustment.generated;
        listed = 1;
      }
      float& logit = logits.values[adjustment.token];
      adjustments[i].bias = logit;  // the bias has been read, so its place can keep the logit
      logit = adjusted(logit, adjustment, row.sampling);
    }
    unlisted = block_reduce(listed, 0.0F, Add{}) == 0 && input != kNone && input < logits.vocab;
    if (unlisted && thread_index() == 0) {
      input_logit = logits.values[input];
      logits.values[input] = adjusted(input_logit, {input, 1, 1, 0}, row.sampling);
    }
    block_barrier();
    best = best_of_block(logits.own_best());
  }

  const TokenId chosen = draw(logits, row, best);
  if (!adjusts || row.processed) return chosen;

  for (int i = thread_index(); i < row.adjustment_count; i += thread_count()) {
    if (adjustments[i].token < logits.vocab) logits.values[adjustments[i].token] = adjustments[i].bias;
  }
  if (unlisted && thread_index() == 0) logits.values[input] = input_logit;
  block_barrier();
  return chosen;
}

// Returns the highest logit that is left. It overwrites only the logits of tokens that can't be chosen, so
// nothing needs to be put back.
__device__ Candidate apply_mask(const Logits& logits, const MaskWord* mask) {
  block_barrier();
  logits.update([&](int first, Columns<4>& four) {
    const MaskWord bits = mask[first / 32] >> first % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) four.at[i] = (bits >> i & 1) != 0 ? four.at[i] : -INFINITY;
  });
  return best_of_block(logits.own_best());
}

// `own` is the best of this thread's tokens.
template <class Score>
__device__ void list_top(const SampleArgs& args, const Logits& logits, int count, Candidate own,
                         Score scored) {
  for (int place = 0; place < count; ++place) {
    const Candidate next = best_of_block(own);
    if (thread_index() == 0) args.top[place * gridDim.x + blockIdx.x] = scored(next.id);
    if (own.id == next.id) own = logits.own_best_after(next);
  }
}

__device__ int rank_of(const Logits& logits, TokenId token) {
  const float own = token < logits.vocab ? logits.values[token] : -INFINITY;
  float likelier = 0;
  logits.for_each([&](int, float value, uint32_t) { likelier += value > own ? 1 : 0; });
  return 1 + static_cast<int>(block_reduce(likelier, 0.0F, Add{}));
}

// There are seldom more rows than multiprocessors, so a block may take all of one's registers.
__global__ __launch_bounds__(kSampleThreads, 1) void sample_kernel(const __grid_constant__ SampleArgs args) {
  const SampleRow row = args.samples[blockIdx.x].row;
  if (row.vocab == 0) return;
  const Logits logits = logits_of_block(args);
  Choosing& result = args.results[blockIdx.x];
  if (!args.finished) add_bias_gain_and_shift(args, logits);
  if (args.scale != 1) logits.update([&](int, Columns<4>& four) { four *= args.scale; });
  if (args.soft_cap != 0) {
    logits.update([&](int, Columns<4>& four) {
#pragma unroll
      for (float& x : four.at) x = args.soft_cap * tanhf(x / args.soft_cap);
    });
  }
  logits.pad();

  const Candidate own = logits.own_best();
  const Candidate best = best_of_block(own);
  float sum = 0;
  logits.for_each([&](int, float value, uint32_t) { sum += fast_exp(value - best.value); });
  // NaN or +infinity among the logits makes this NaN.
  const float log_sum = logf(block_reduce(sum, 0.0F, Add{}));
  const auto scored = [&](int id) -> TokenLogprob {
    if (id >= row.vocab) return {0, NAN};
    return {id, logits.values[id] - best.value - log_sum};
  };

  list_top(args, logits, row.processed ? 0 : row.top_logprobs, own, scored);

  const Candidate allowed =
      row.first_mask_word == kNoMask ? best : apply_mask(logits, args.masks + row.first_mask_word);
  const TokenId chosen = row.forced >= 0 ? row.forced : adjust_and_draw(args, logits, row, allowed);
  const int rank = row.forced >= 0 ? rank_of(logits, chosen) : 0;
  if (thread_index() == 0) result = {scored(chosen), rank};
}

// The logits are masked and adjusted by now. This is a kernel of its own, since only it must find where top-p
// ends, and most steps have no use for that.
__global__ __launch_bounds__(kSampleThreads,
                             1) void processed_kernel(const __grid_constant__ SampleArgs args) {
  const SampleRow row = args.samples[blockIdx.x].row;
  if (row.vocab == 0 || !row.processed) return;
  const TokenLogprob chosen = args.results[blockIdx.x].chosen;
  if (!(fabsf(chosen.logprob) < INFINITY)) return;
  const Logits logits = logits_of_block(args);
  const Sampling sampling = row.sampling.temperature == 0 ? Sampling{} : row.sampling;
  const Candidate own = logits.own_best();
  const float highest = best_of_block(own).value;
  const float sharpness = fminf(1 / sampling.temperature, FLT_MAX);
  const auto probability = [&](float value) { return fast_exp((value - highest) * sharpness); };

  Logits kept = logits;
  float lowest = kept.keep_top_k(sampling.top_k, highest);
  if (sampling.top_p < 1) {
    const float needed = sampling.top_p * kept.cut(lowest, 0, probability).weight_above;
    lowest = kept.keep_highest(needed, lowest, highest, probability);
  }
  if (sampling.min_p > 0) lowest = fmaxf(lowest, highest + logf(sampling.min_p) / sharpness);
  // At a filter's very edge, the draw may have rounded the other way.
  lowest = fminf(lowest, logits.values[chosen.token]);
  const float log_sum = logf(Logits(logits).cut(lowest, 0, probability).weight_above);
  const auto scored = [&](int id) -> TokenLogprob {
    const float value = logits.values[id];
    return {id, value >= lowest ? (value - highest) * sharpness - log_sum : -INFINITY};
  };
  list_top(args, logits, row.top_logprobs, own, scored);
  if (thread_index() == 0) args.results[blockIdx.x].chosen = scored(chosen.token);
}

int threads_for(const SampleArgs& args) {
  return block_threads(ceil_div(args.base_vocab, 16), kSampleThreads);
}

}  // namespace

void finish_logits(const SampleArgs& args, int rows, cudaStream_t stream) {
  launch(finish_logits_kernel, dim3(rows), threads_for(args), stream, args);
}

void sample_rows(const SampleArgs& args, int rows, cudaStream_t stream) {
  launch(sample_kernel, dim3(rows), threads_for(args), stream, args);
}

void score_processed_rows(const SampleArgs& args, int rows, cudaStream_t stream) {
  launch(processed_kernel, dim3(rows), threads_for(args), stream, args);
}

}  // namespace troupe::kernels::cuda
