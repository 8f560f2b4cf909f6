// Part of all.h: products in vector registers.
//
// A function with the number of rows as a template argument, if it is given fewer, calls its own version for
// one row less.

constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;
constexpr int kSumRegisters = kHas32Registers ? 16 : 12;
constexpr int kStripVectors = kStrip / kLanes;

template <int kRows, int kVectors>
HWY_INLINE void start_sums(Sums<kRows, kVectors>& sums, const Rows& start, int column) {
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        start.data ? load(start[i / kVectors] + column + i % kVectors * kLanes) : all(0);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void store_sums(const Sums<kRows, kVectors>& sums, Rows out, int column) {
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors], out[i / kVectors] + column + i % kVectors * kLanes);
  }
}

template <class Kind>
class VectorUnit {
 public:
  using Arithmetic = Kind;
  using Operand = typename Arithmetic::Operand;

  static constexpr int kGroupRows = kSumRegisters / 2;
  // With so few rows, the sums of a whole strip fit the registers, and one pass reads it.
  static constexpr int kOnePassRows = kSumRegisters / kStripVectors;
  static constexpr bool kReadsRegisters = true;

  // out = start + in * columns, for up to kGroupRows rows.
  template <class Layout, int kRows = kGroupRows>
  static HWY_INLINE void multiply(const Operands& in, const Layout& columns, const Rows& start,
                                  const Rows& out, const Lookahead& ahead = {}) {
    if constexpr (kRows > 1) {
      if (in.count < kRows) return multiply<Layout, kRows - 1>(in, columns, start, out, ahead);
    }
    multiply_rows<kRows>(in, columns, start, out, ahead);
  }

  static void shrink(Operands in, int inputs, const Bf16* tiles, float scale, Rows out) {
    for (int row = 0; row < in.count; row += kShrinkRows) {
      const int rows = in.count - row;
      shrink_rows<kShrinkRows>(in.slice(row, rows), inputs, tiles, scale, out.slice(row, rows));
    }
  }

 private:
  static constexpr int kShrinkRows = 3;

  template <int kRows, int kVectors, class Weight>
  static HWY_INLINE void add_pair(Sums<kRows, kVectors>& sums, const RowStarts<Operand, kRows>& rows,
                                  size_t term, const Weight* first, ptrdiff_t apart) {
    const Weight* weights[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = first + v * kLanes / kHalfStrip * apart + v * kLanes % kHalfStrip * 2;
    }
    Arithmetic::template add<kRows, kVectors>(sums, rows, term, weights);
  }

  template <int kRows, class Layout>
  static HWY_NOINLINE void multiply_rows(const Operands& in, const Layout& columns, const Rows& start,
                                         const Rows& out, const Lookahead& ahead) {
    constexpr int kVectors = kRows <= kOnePassRows ? kStripVectors : 2;
    constexpr int kPasses = kStripVectors / kVectors;
    // Each pass fetches so many of the next group's rows, and a panel of strips thus fetches them all.
    constexpr int kRowFetches = kRows <= kOnePassRows ? 0 : (kRows - 1) / (kPasses * kPanelStrips) + 1;
    const RowStarts<Operand, kRows> rows(in);
    const size_t step = (ahead.step + kPasses - 1) / kPasses;
    int next_row = kRows;
    for (int strip = 0; strip < columns.strips; ++strip) {
      if (ahead.next_group) prefetch_sums(out.slice(kRows, kRows), strip * kStrip);
      const std::byte* fetched = ahead.weights + strip * ahead.strip_bytes;
      const std::byte* due = fetched;
      const ptrdiff_t apart = columns.apart(strip);
      for (int column = 0; column < kStrip; column += kVectors * kLanes, next_row += kRowFetches) {
        const bool fetches_rows = ahead.next_group && next_row < 2 * kRows;
        const RowStarts<Operand, std::max(kRowFetches, 1)> later(in.slice(fetches_rows ? next_row : 0, 0));
        Sums<kRows, kVectors> sums;
        start_sums<kRows, kVectors>(sums, start, strip * kStrip + column);
        size_t term = 0;
        for (int run = 0; run < columns.runs; ++run) {
          const auto* first = columns.run(strip, run) + column / kHalfStrip * apart + column % kHalfStrip * 2;
          for (const size_t end = term + columns.terms; term != end; term += kTileRanks) {
            if constexpr (Layout::kLooksAhead) {
              for (due += step; fetched < due; fetched += kCacheLine) prefetch(fetched);
#pragma GCC unroll 2
              for (int i = 0; i < kRowFetches; ++i) prefetch(later.at[i] + term);
            }
#pragma GCC unroll 4
            for (int i = 0; i < kTileRanks; i += 2, first += 2 * columns.width) {
              add_pair(sums, rows, term + i, first, apart);
            }
          }
        }
        store_sums<kRows, kVectors>(sums, out, strip * kStrip + column);
      }
    }
  }

  // The lanes run along the inputs here, since that is how a tile of `down` lies.
  template <int kRows>
  static HWY_NOINLINE void shrink_rows(const Operands& in, int inputs, const Bf16* tiles, float scale,
                                       const Rows& out) {
    if constexpr (kRows > 1) {
      if (in.count < kRows) return shrink_rows<kRows - 1>(in, inputs, tiles, scale, out);
    }
    constexpr int kRanks = kRows == 1 || kHas32Registers ? kTileRanks : kTileRanks / 2;
    const auto* rows = reinterpret_cast<const Operand*>(in.data);
    const size_t stride = in.stride_bytes / sizeof(Operand);
    for (int first = 0; first < kTileRanks; first += kRanks) {
      Sums<kRows, kRanks> sums;
      start_sums<kRows, kRanks>(sums, {}, 0);
      const Bf16* tile = tiles + first * kTileWidth;
      for (int input = 0; input < inputs; input += kTileWidth, tile += kTileElements) {
        // A lone token uses each weight once, so its speed is that of memory.
        if constexpr (kRows == 1) prefetch(tile + kStreamingDistance / sizeof(Bf16), kTileBytes);
        for (int i = 0; i < kTileWidth; i += Arithmetic::kStep) {
#pragma GCC unroll 8
          for (int r = 0; r < kRanks; ++r) {
            const auto weights = Arithmetic::load_step(tile + r * kTileWidth + i);
#pragma GCC unroll 3
            for (int row = 0; row < kRows; ++row) {
              sums[row][r] = Arithmetic::add_step(
                  sums[row][r], Arithmetic::load_step(rows + row * stride + input + i), weights);
            }
          }
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kRanks; ++i) {
        out[i / kRanks][first + i % kRanks] = scale * sum_of(sums[i / kRanks][i % kRanks]);
      }
    }
  }
};
