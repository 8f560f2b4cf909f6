#pragma once

// Reading an adapter through its page table, and applying its changes to a few columns.

#include "kernels/cuda/lanes.cuh"

namespace troupe::kernels::cuda {

class PagedPack {
 public:
  __device__ PagedPack(const StepView& step, int pack)
      : pool_(step.pool), pages_(step.pages + pack), page_tiles_(step.page_tiles) {}

  __device__ uint32_t pool_tile(TileIndex index) const {
    return pages_[index / page_tiles_] * page_tiles_ + index % page_tiles_;
  }

  __device__ const std::byte* tile(TileIndex index) const {
    return pool_ + size_t{pool_tile(index)} * kTileBytes;
  }

  // Only the rest of the element's tile follows it in memory.
  template <class T>
  __device__ const T* element(TileIndex array, size_t index) const {
    constexpr size_t kPerTile = kTileBytes / sizeof(T);
    return reinterpret_cast<const T*>(tile(array + static_cast<TileIndex>(index / kPerTile))) +
           index % kPerTile;
  }

  template <int N>
  __device__ Columns<N> floats(TileIndex array, int first) const {
    return load<Columns<N>>(element<float>(array, first));
  }

  __device__ const SiteChange& site(int index) const { return *element<SiteChange>(0, index); }

 private:
  const std::byte* pool_;
  const PageId* pages_;
  uint32_t page_tiles_;
};

__device__ __forceinline__ bool may_change(const StepView& step, int pack, int site, int flags) {
  return site != kNoSite && (step.site_flags[site] & flags) != 0 && pack != kNone;
}

template <int N>
__device__ __forceinline__ void apply_gain_and_shift(const StepView& step, int pack, int site, int output,
                                                     Columns<N>& values) {
  if (!may_change(step, pack, site, kGainOrShift)) return;
  const PagedPack adapter(step, pack);
  const SiteChange& change = adapter.site(site);
  if (change.gain != 0) values *= adapter.floats<N>(change.gain, output);
  if (change.shift != 0) values += adapter.floats<N>(change.shift, output);
}

// A thread stalls at the first use of what it loads, so kernels call fetch() for all their inputs before they
// call finish() on any.
template <int N>
struct Fetched {
  Bf16Pairs<N> base;
  Bf16Pairs<N> delta;  // stale, unless the row and its part have an update
};

template <int N>
__device__ __forceinline__ Fetched<N> fetch(const RowSource& source, int row, int column) {
  const size_t offset = static_cast<size_t>(row) * source.width + column;
  Fetched<N> fetched{load<Bf16Pairs<N>>(source.rows + offset), {}};
  if (source.delta != nullptr) fetched.delta = load<Bf16Pairs<N>>(source.delta + offset);
  return fetched;
}

// A linear layer's result. `update` is a low-rank update that didn't go through the source's delta.
template <int N>
__device__ __forceinline__ Columns<N> finish(const StepView& step, const RowSource& source, int row,
                                             int column, const Fetched<N>& fetched,
                                             const Columns<N>& update = {}) {
  Columns<N> values = unpack_bf16(fetched.base);
  values += update;
  if (source.bias != nullptr) values += load<Columns<N>>(source.bias + column);
  if (source.parts.count == 0) return values;

  int index = 0;
  while (index + 1 < source.parts.count && column >= source.parts.of[index + 1].first_output) ++index;
  const LinearPart& part = source.parts.of[index];
  const TokenInfo& token = step.tokens[row];
  if (source.delta != nullptr && token.in_lora_tile && (step.site_flags[part.site] & kLowRank) != 0) {
    values += unpack_bf16(fetched.delta);
  }
  apply_gain_and_shift(step, token.pack, part.site, column - part.first_output, values);
  return values;
}

struct NormParameters {
  Columns<kVector> weight;
  Columns<kVector> bias;
};

__device__ __forceinline__ NormParameters read_norm(const StepView& step, const NormView& norm, int pack,
                                                    int column) {
  NormParameters result{load<Columns<kVector>>(norm.weight + column), {}};
  if (norm.bias != nullptr) result.bias = load<Columns<kVector>>(norm.bias + column);
  if (may_change(step, pack, norm.site, kGainOrShift)) {
    const PagedPack adapter(step, pack);
    const SiteChange& change = adapter.site(norm.site);
    if (change.gain != 0) result.weight = adapter.floats<kVector>(change.gain, column);
    if (change.shift != 0) result.bias = adapter.floats<kVector>(change.shift, column);
  }
  return result;
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

__device__ __forceinline__ float value_of(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

template <int N>
__device__ __forceinline__ void apply_activation(Activation function, Columns<N>& values) {
  if (function == Activation::gelu) {
#pragma unroll
    for (float& x : values.at) x *= 0.5F * (1 + erff(x * 0.70710678F));
    return;
  }
  // The other two are x * sigmoid(y), since (1 + tanh(z)) / 2 = sigmoid(2z).
#pragma unroll
  for (float& x : values.at) {
    const float y = function == Activation::silu ? x : 1.59576912F * (x + 0.044715F * x * x * x);
    x = __fdividef(x, 1 + fast_exp(-y));
  }
}

}  // namespace troupe::kernels::cuda
