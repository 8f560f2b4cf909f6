// Log-probabilities and sampling. A block makes a few passes over one row of logits, with no sort and no
// atomics.

#include <cfloat>
#include <climits>

#include "kernels/cuda/changes.cuh"
#include "kernels/random.h"

namespace troupe::kernels::cuda {
namespace {

constexpr int kSampleThreads = 1024;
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

// One row. The whole block calls cut and threshold together.
struct Logits {
  float* values;
  int vocab;

  // Visits this thread's share, which is the same in every pass.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 4
    for (int first = 4 * thread_index(); first < vocab; first += 4 * thread_count()) {
      const auto four = load<Columns<4>>(values + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < vocab) visit(first + i, four.at[i]);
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

  __device__ Candidate own_best_after(const Candidate& previous) const {
    Candidate best = no_candidate();
    for_each([&](int id, float value) {
      if (precedes(previous, {value, id})) best = Better{}(best, {value, id});
    });
    return best;
  }

  __device__ Candidate own_best() const { return own_best_after({INFINITY, kNone}); }

  template <class Weigh>
  __device__ Cut cut(float pivot, Weigh weigh) const {
    const Cut nothing{0, INFINITY, -INFINITY};
    Cut own = nothing;
    for_each([&](int, float value) {
      own = JoinCuts{}(own, value >= pivot ? Cut{weigh(value), value, -INFINITY} : Cut{0, INFINITY, value});
    });
    return block_reduce(own, nothing, JoinCuts{});
  }

  // The highest logit in [low, high] that, with those above it, weighs `needed`; failing that, `low`.
  // Each pass halves the range and then shrinks it to the logits within it, so about a dozen are enough.
  template <class Weigh>
  __device__ float threshold(float low, float high, float needed, Weigh weigh) const {
    while (low < high) {
      const float middle = low / 2 + high / 2;
      const Cut parts = cut(middle > low && middle < high ? middle : high, weigh);
      if (parts.weight_above >= needed) {
        low = parts.lowest_above;
      } else {
        high = parts.highest_below;
      }
    }
    return low;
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
__device__ TokenId draw(const Logits& logits, const SampleRow& row, const Candidate& best) {
  const Sampling& sampling = row.sampling;
  if (sampling.temperature == 0 || !(fabsf(best.value) < INFINITY)) return best.id;
  const float sharpness = fminf(1 / sampling.temperature, FLT_MAX);
  const auto scaled = [&](float value) { return (value - best.value) * sharpness; };
  const auto probability = [&](float value) { return expf(scaled(value)); };
  const auto one = [](float) { return 1.0F; };

  float lowest_kept = -FLT_MAX;
  if (sampling.top_k > 0 && sampling.top_k < logits.vocab) {
    const float lowest = logits.cut(lowest_kept, one).lowest_above;
    lowest_kept = logits.threshold(lowest, best.value, static_cast<float>(sampling.top_k), one);
  }
  if (sampling.top_p < 1) {
    const Cut kept = logits.cut(lowest_kept, probability);
    lowest_kept =
        logits.threshold(kept.lowest_above, best.value, sampling.top_p * kept.weight_above, probability);
  }

  const float least = sampling.min_p > 0 ? fmaxf(logf(sampling.min_p), -kNoiseRange) : -kNoiseRange;
  const uint64_t key = sampling_key(sampling.seed, row.position);
  Candidate winner = no_candidate();
  logits.for_each([&](int id, float value) {
    if (value < lowest_kept || scaled(value) < least) return;
    winner = Better{}(winner, {scaled(value) - logf(-logf(sampling_uniform(key, id))), id});
  });
  return best_of_block(winner).id;
}

// Draws from the adjusted logits, and then puts the model's own back.
__device__ TokenId adjust_and_draw(const SampleArgs& args, const Logits& logits, const SampleRow& row) {
  TokenAdjustment* adjustments = args.adjustments + row.first_adjustment;
  const TokenId input = row.count_input ? args.step.tokens[row.token].token : kNone;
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
  const bool unlisted = block_reduce(listed, 0.0F, Add{}) == 0 && input != kNone && input < logits.vocab;
  float input_logit = 0;
  if (unlisted && thread_index() == 0) {
    input_logit = logits.values[input];
    logits.values[input] = adjusted(input_logit, {input, 1, 1, 0}, row.sampling);
  }
  block_barrier();

  const TokenId chosen = draw(logits, row, best_of_block(logits.own_best()));

  for (int i = thread_index(); i < row.adjustment_count; i += thread_count()) {
    if (adjustments[i].token < logits.vocab) logits.values[adjustments[i].token] = adjustments[i].bias;
  }
  if (unlisted && thread_index() == 0) logits.values[input] = input_logit;
  block_barrier();
  return chosen;
}

__global__ __launch_bounds__(kSampleThreads) void sample_kernel(const __grid_constant__ SampleArgs args) {
  const SampleRow row = args.samples[blockIdx.x].row;
  if (row.vocab == 0) return;
  const Logits logits = logits_of_block(args);
  SampleResult& result = args.results[blockIdx.x];
  if (!args.finished) add_bias_gain_and_shift(args, logits);
  if (args.soft_cap != 0) {
    logits.update([&](int, Columns<4>& four) {
#pragma unroll
      for (float& x : four.at) x = args.soft_cap * tanhf(x / args.soft_cap);
    });
  }

  Candidate own = logits.own_best();
  const Candidate best = best_of_block(own);
  float sum = 0;
  logits.for_each([&](int, float value) { sum += expf(value - best.value); });
  // NaN or +infinity among the logits makes this NaN.
  const float log_sum = logf(block_reduce(sum, 0.0F, Add{}));
  const auto scored = [&](int id) -> TokenLogprob {
    if (id >= row.vocab) return {0, NAN};
    return {id, logits.values[id] - best.value - log_sum};
  };

  for (int place = 0; place < row.top_logprobs; ++place) {
    const Candidate next = best_of_block(own);
    if (thread_index() == 0) result.top[place] = scored(next.id);
    if (own.id == next.id) own = logits.own_best_after(next);
  }

  TokenId chosen = row.forced;
  if (chosen < 0 && (row.adjustment_count > 0 || row.count_input)) {
    block_barrier();
    chosen = adjust_and_draw(args, logits, row);
  } else if (chosen < 0) {
    chosen = draw(logits, row, best);
  }
  if (thread_index() == 0) result.chosen = scored(chosen);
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

}  // namespace troupe::kernels::cuda
