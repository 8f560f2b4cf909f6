// Part of simd.cpp, once for each instruction set: products of fp32 rows and bf16 weights.
//
// Loops over a block of sums are unrolled, so that the block lives in registers. A function that takes the
// number of rows as a template argument hands fewer rows down to its next smaller self.

constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;
constexpr int kCacheLine = 64;

// Floats from the low and the high halves of a vector of 32-bit words.
template <class D>
HWY_INLINE hn::Vec<D> low_halves(D d, const Bf16* pairs) {
  const hn::RebindToUnsigned<D> words;
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::LoadU(words, reinterpret_cast<const uint32_t*>(pairs))));
}

template <class D>
HWY_INLINE hn::Vec<D> high_halves(D d, const Bf16* pairs) {
  const hn::RebindToUnsigned<D> words;
  const auto both = hn::LoadU(words, reinterpret_cast<const uint32_t*>(pairs));
  return hn::BitCast(d, hn::And(both, hn::Set(words, 0xFFFF0000)));
}

// Weights that are already floats lie as two vectors, one after the other.
HWY_INLINE Vec low_halves(Floats, const float* pairs) { return load(pairs); }
HWY_INLINE Vec high_halves(Floats, const float* pairs) { return load(pairs + kLanes); }

HWY_INLINE Vec widen(const Bf16* values) {
  const hn::Rebind<uint16_t, Floats> halves;
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::LoadU(halves, reinterpret_cast<const uint16_t*>(values));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
}

// Sums of kRows rows times two vectors of columns.
template <class D, int kRows>
struct PairSums {
  hn::Vec<D> low[kRows];
  hn::Vec<D> high[kRows];

  HWY_INLINE void start(hn::Vec<D> first_low, hn::Vec<D> first_high) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      low[row] = first_low;
      high[row] = first_high;
    }
  }

  // Adds column[row * stride] * pairs to each row.
  template <class Weight>
  HWY_INLINE void add(const float* column, size_t stride, const Weight* pairs) {
    const auto low_weights = low_halves(D(), pairs);
    const auto high_weights = high_halves(D(), pairs);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#if HWY_TARGET == HWY_AVX2
      // Six rows need all 16 registers. Left to itself, GCC moves the sums about and spills some.
      asm("vbroadcastss %2, %%ymm15; vfmadd231ps %%ymm15, %3, %0; vfmadd231ps %%ymm15, %4, %1"
          : "+x"(low[row].raw), "+x"(high[row].raw)
          : "m"(column[row * stride]), "x"(low_weights.raw), "x"(high_weights.raw)
          : "xmm15");
#else
      const auto x = hn::Set(D(), column[row * stride]);
      low[row] = hn::MulAdd(x, low_weights, low[row]);
      high[row] = hn::MulAdd(x, high_weights, high[row]);
#endif
    }
  }

  HWY_INLINE void store(float* low_out, float* high_out, size_t stride) const {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      hn::StoreU(low[row], D(), low_out + row * stride);
      hn::StoreU(high[row], D(), high_out + row * stride);
    }
  }
};

constexpr int kPanel = 2 * kLanes;
constexpr int kPanelRows = kHas32Registers ? 8 : 6;
constexpr int kInputsPerTurn = 4;

// Rows pass over a panel in groups of nearly equal size.
struct RowGroups {
  explicit RowGroups(int rows)
      : count((rows + kPanelRows - 1) / kPanelRows), least(rows / count), fuller(rows % count) {}

  int size(int group) const { return least + (group < fuller); }

  int count;
  int least;
  int fuller;
};

// A group becomes [turns][rows][kInputsPerTurn]. The products then need one
// pointer in place of one for each row.
inline void interleave(Rows in, int inputs, float* out) {
  const RowGroups groups(in.count);
  for (int group = 0, first = 0; group < groups.count; first += groups.size(group++)) {
    for (int input = 0; input < inputs; input += kInputsPerTurn) {
      for (int row = first; row < first + groups.size(group); ++row, out += kInputsPerTurn) {
        hwy::CopyBytes<sizeof(float) * kInputsPerTurn>(in[row] + input, out);
      }
    }
  }
}

// Memory to bring into the cache, a step for each turn of a product's loop.
struct Lookahead {
  const char* next;
  size_t step;
};

template <int kRows, class Weight>
HWY_INLINE void multiply_panel(const float* in, int inputs, const Weight* panel, const float* bias, Rows out,
                               Lookahead ahead) {
  if constexpr (kRows > 1) {
    if (out.count < kRows) return multiply_panel<kRows - 1>(in, inputs, panel, bias, out, ahead);
  }
  PairSums<Floats, kRows> sums;
  sums.start(bias ? load(bias) : all(0), bias ? load(bias + kLanes) : all(0));
  for (const Weight* end = panel + inputs * kPanel; panel < end; panel += kInputsPerTurn * kPanel) {
#pragma GCC unroll 4
    for (int line = 0; line < kInputsPerTurn * kPanel * 2; line += kCacheLine) {
      __builtin_prefetch(ahead.next + line, 0, 2);
    }
    ahead.next += ahead.step;
#pragma GCC unroll 4
    for (int k = 0; k < kInputsPerTurn; ++k) sums.add(in + k, kInputsPerTurn, panel + k * kPanel);
    in += kRows * kInputsPerTurn;
  }
  sums.store(out.data, out.data + kLanes, out.stride);
}

// Fetches `bytes_ahead` from `ahead` on for each panel, spread evenly over the groups of rows.
template <class Weight>
HWY_NOINLINE void multiply_panels(const float* in, int inputs, const Weight* panels, const float* bias,
                                  Rows out, const void* ahead, int bytes_ahead) {
  const RowGroups groups(out.count);
  const int turns = inputs / kInputsPerTurn * groups.count;
  const size_t step = (bytes_ahead + turns - 1) / turns;
  const int bytes_per_group = bytes_ahead / groups.count;
  for (int column = 0; column < kStrip; column += kPanel) {
    const char* next = static_cast<const char*>(ahead) + column / kPanel * bytes_ahead;
    for (int group = 0, first = 0; group < groups.count;
         first += groups.size(group++), next += bytes_per_group) {
      multiply_panel<kPanelRows>(in + first * inputs, inputs, panels + column * inputs,
                                 bias ? bias + column : nullptr,
                                 out.slice(first, groups.size(group)).from_column(column), {next, step});
    }
  }
}

constexpr int kStreamingDistance = 2048;

inline void multiply_strip(const float* in, int inputs, const Bf16* strip, const float* bias, Rows out) {
  // One group is bound by memory and looks a little ahead. Several share the fetching of the next panel.
  const int panel_bytes = sizeof(Bf16) * kPanel * inputs;
  const int distance = out.count <= kPanelRows ? kStreamingDistance : panel_bytes;
  multiply_panels(in, inputs, strip, bias, out, strip + distance / sizeof(Bf16), panel_bytes);
}

constexpr int kTileElements = kTileRanks * kTileWidth;
constexpr int kLowRankRows = 3;

// A lone token uses each weight once, so its speed is that of memory.
HWY_INLINE void prefetch_tile_after(const Bf16* tile) {
  constexpr int kTilesAhead = 4;
#pragma GCC unroll 8
  for (int line = 0; line < kTileBytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(tile + kTilesAhead * kTileElements) + line);
  }
}

template <int kRows>
HWY_NOINLINE void shrink_rows(const Rows& in, int inputs, const Bf16* tiles, float scale, const Rows& out) {
  if constexpr (kRows > 1) {
    if (in.count < kRows) return shrink_rows<kRows - 1>(in, inputs, tiles, scale, out);
  }
  constexpr int kRanks = kRows == 1 || kHas32Registers ? kTileRanks : kTileRanks / 2;
  for (int first = 0; first < kTileRanks; first += kRanks) {
    Vec sums[kRows * kRanks];
#pragma GCC unroll 24
    for (Vec& sum : sums) sum = all(0);
    const Bf16* tile = tiles + first * kTileWidth;
    for (int input = 0; input < inputs; input += kTileWidth, tile += kTileElements) {
      if constexpr (kRows == 1) prefetch_tile_after(tile);
      for (int i = 0; i < kTileWidth; i += kLanes) {
#pragma GCC unroll 8
        for (int r = 0; r < kRanks; ++r) {
          const Vec weights = widen(tile + r * kTileWidth + i);
#pragma GCC unroll 3
          for (int row = 0; row < kRows; ++row) {
            sums[row * kRanks + r] = hn::MulAdd(load(in[row] + input + i), weights, sums[row * kRanks + r]);
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kRanks; ++i) out[i / kRanks][first + i % kRanks] = scale * sum_of(sums[i]);
  }
}

inline void shrink(Rows in, int inputs, const Bf16* tiles, float scale, Rows out) {
  for (int row = 0; row < in.count; row += kLowRankRows) {
    const int rows = in.count - row;
    shrink_rows<kLowRankRows>(in.slice(row, rows), inputs, tiles, scale, out.slice(row, rows));
  }
}

template <int kRows>
HWY_NOINLINE void expand_rows(Rows in, int rank, const Bf16* tiles, int outputs, Rows out) {
  if constexpr (kRows > 1) {
    if (in.count < kRows) return expand_rows<kRows - 1>(in, rank, tiles, outputs, out);
  }
  constexpr int kVectors = std::min(4, kTileWidth / kLanes);
  for (int output = 0; output < outputs; output += kVectors * kLanes) {
    const Bf16* pairs = tiles + output / kTileWidth * kTileWidth * rank + output % kTileWidth * 2;
    Vec sums[kRows * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] = load(out[i / kVectors] + output + i % kVectors * kLanes);
    for (int r = 0; r < rank; r += 2, pairs += 2 * kTileWidth) {
      if (kRows == 1 && r % kTileRanks == 0) prefetch_tile_after(pairs);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Bf16* words = pairs + v * 2 * kLanes;
          const Vec weights = half == 0 ? low_halves(kFloats, words) : high_halves(kFloats, words);
#pragma GCC unroll 3
          for (int row = 0; row < kRows; ++row) {
            sums[row * kVectors + v] = hn::MulAdd(all(in[row][r + half]), weights, sums[row * kVectors + v]);
          }
        }
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i)
      store(sums[i], out[i / kVectors] + output + i % kVectors * kLanes);
  }
}

inline void expand(Rows in, int rank, const Bf16* tiles, int outputs, Rows out) {
  for (int row = 0; row < in.count; row += kLowRankRows) {
    const int rows = in.count - row;
    expand_rows<kLowRankRows>(in.slice(row, rows), rank, tiles, outputs, out.slice(row, rows));
  }
}
