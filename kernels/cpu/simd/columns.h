// Part of all.h: where a product finds its weights, and what it fetches meanwhile.
//
// A unit multiplies a group of rows by some strips of kStrip columns, which one of three types describes. A
// strip's terms come in runs of equal length. A run's first kHalfStrip columns lie at
// paired_index(term, column, width), and the others apart(strip) elements further on.

constexpr int kHalfStrip = kStrip / 2;

template <class Weight>
struct WeightColumns {
  static constexpr bool kLooksAhead = true;
  static constexpr int runs = 1;
  static constexpr int width = kStrip;
  static constexpr ptrdiff_t apart(int) { return paired_index(0, kHalfStrip, width); }
  const Weight* first;
  size_t strip_elements;
  int strips;
  int terms;

  const Weight* run(int strip, int) const { return first + strip * strip_elements; }
};

// The keys of two pages make a strip. A last page without a partner is read twice.
struct KeyColumns {
  static constexpr bool kLooksAhead = false;
  static constexpr int runs = 1;
  static constexpr int width = kPageTokens;
  const Bf16* const* blocks;
  int pages;
  int strips;
  int terms;

  const Bf16* run(int strip, int) const { return blocks[2 * strip]; }
  ptrdiff_t apart(int strip) const { return blocks[std::min(2 * strip + 1, pages - 1)] - run(strip, 0); }
};

// The values have a run for each page.
struct ValueColumns {
  static constexpr bool kLooksAhead = false;
  static constexpr int terms = kPageTokens;
  static constexpr ptrdiff_t apart(int) { return paired_index(0, kHalfStrip, kStrip); }
  const Bf16* const* blocks;
  int runs;
  int strips;
  int width;

  const Bf16* run(int strip, int page) const {
    return blocks[page] + paired_index(kPageTokens, strip * kStrip, width);
  }
};

constexpr int kCacheLine = 64;
constexpr int kTileElements = kTileRanks * kTileWidth;
// How far to look ahead in a stream of weights that are each used once. Measured on Zen 5 and on Zen 3.
constexpr int kStreamingDistance = HWY_TARGET == HWY_AVX3 ? 4096 : 2048;

// What to bring into the cache while a group runs. Processors drop prefetches that come in bursts, so these
// are spread over the product's loop.
struct Lookahead {
  const std::byte* weights = nullptr;  // for the first strip
  size_t strip_bytes = 0;
  size_t step = 0;          // bytes for each kTileRanks terms
  bool next_group = false;  // its rows and its sums
};

HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

HWY_INLINE void prefetch(const void* address, size_t bytes) {
#pragma GCC unroll 8
  for (size_t at = 0; at < bytes; at += kCacheLine) prefetch(static_cast<const std::byte*>(address) + at);
}

HWY_INLINE void prefetch_sums(const Rows& out, int column) {
  for (int row = 0; row < out.count; ++row) prefetch(out[row] + column, kStrip * sizeof(float));
}
