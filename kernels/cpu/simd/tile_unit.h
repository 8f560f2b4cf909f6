// Part of simd.cpp, after all.h: products in AMX's eight tile registers, each of up to 16 rows of 64 bytes.

// What `ldtilecfg` reads.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// `Tiles` supplies five instructions: configure(config), load<T>(from, stride), zero<T>(), store<T>(to,
// stride) and dot<Sums, Rows, Columns>().
template <class Tiles, class Kind>
class TileUnit {
 public:
  using Arithmetic = Kind;
  using Operand = Bf16;

  static constexpr int kRegisterRows = 16;
  static constexpr int kGroupRows = 2 * kRegisterRows;
  static constexpr int kOnePassRows = kGroupRows;
  static constexpr bool kReadsRegisters = false;

  // out = start + in * columns, for up to kGroupRows rows.
  template <class Layout>
  static HWY_NOINLINE void multiply(const Operands& in, const Layout& columns, const Rows& start,
                                    const Rows& out, const Lookahead& ahead = {}) {
    const int depth = std::gcd(columns.terms, kTileWidth);
    shape_tiles({in.count, depth});
    const bool two = in.count > kRegisterRows;
    const size_t column_stride = 2 * sizeof(Bf16) * columns.width;
    const size_t ahead_bytes = ahead.step * depth / kTileRanks;
    for (int strip = 0; strip < columns.strips; ++strip) {
      begin<kUpperLeft, kUpperRight>(start, 0, strip * kStrip);
      if (two) begin<kLowerLeft, kLowerRight>(start, kRegisterRows, strip * kStrip);
      const std::byte* terms = in.data;
      const std::byte* next = ahead.weights + strip * ahead.strip_bytes;
      for (int run = 0; run < columns.runs; ++run) {
        for (int term = 0; term < columns.terms; term += depth, terms += depth * sizeof(Bf16)) {
          const Bf16* weights = columns.run(strip, run) + term * columns.width;
          Tiles::template load<kUpper>(terms, in.stride_bytes);
          Tiles::template load<kLeft>(weights, column_stride);
          Tiles::template dot<kUpperLeft, kUpper, kLeft>();
          Tiles::template load<kRight>(weights + columns.apart(strip), column_stride);
          Tiles::template dot<kUpperRight, kUpper, kRight>();
          if (two) {
            Tiles::template load<kLower>(terms + kRegisterRows * in.stride_bytes, in.stride_bytes);
            Tiles::template dot<kLowerLeft, kLower, kLeft>();
            Tiles::template dot<kLowerRight, kLower, kRight>();
          }
          prefetch(next, ahead_bytes);
          next += ahead_bytes;
        }
      }
      finish<kUpperLeft, kUpperRight>(out, 0, strip * kStrip);
      if (two) finish<kLowerLeft, kLowerRight>(out, kRegisterRows, strip * kStrip);
    }
  }

  // A tile of `down` lies by ranks, so it is first turned into columns. Those past kTileRanks stay zero.
  static void shrink(Operands in, int inputs, const Bf16* tiles, float scale, Rows out) {
    thread_local std::vector<Bf16> turned;
    if (std::ssize(turned) < inputs * kStrip) turned.resize(inputs * kStrip);
    for (int input = 0; input < inputs; input += kTileWidth, tiles += kTileElements) {
      prefetch(tiles + kStreamingDistance / sizeof(Bf16), kTileBytes);
      turn_tile(tiles, &turned[input * kStrip]);
    }
    HWY_ALIGN float sums[kGroupRows][kStrip];
    for (int first = 0; first < in.count; first += kGroupRows) {
      const int rows = std::min(kGroupRows, in.count - first);
      multiply(in.slice(first, rows), WeightColumns<Bf16>{turned.data(), 0, 1, inputs}, {},
               {sums[0], kStrip, rows});
      for (int row = 0; row < rows; ++row) {
        for (int r = 0; r < kTileRanks; ++r) out[first + row][r] = scale * sums[row][r];
      }
    }
  }

 private:
  // Four tiles of sums, two of the operands' rows, and two of the columns.
  enum Tile { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpper, kLower, kLeft, kRight };

  struct Shape {
    int rows = 0;
    int depth = 0;  // the terms that one instruction adds
    bool operator==(const Shape&) const = default;
  };

  // Configuring takes about a hundred cycles, so a thread keeps its shape until it needs another. Nothing
  // else on the thread may use the tile registers.
  static void shape_tiles(Shape shape) {
    thread_local Shape present;
    if (shape == present) return;
    present = shape;
    TileConfig config;
    const auto set = [&](Tile tile, int rows, int row_bytes) {
      if (rows <= 0) return;
      config.rows[tile] = rows;
      config.row_bytes[tile] = row_bytes;
    };
    constexpr int kFullRow = kHalfStrip * sizeof(float);
    const int upper = std::min(shape.rows, kRegisterRows);
    for (const Tile tile : {kUpperLeft, kUpperRight}) set(tile, upper, kFullRow);
    for (const Tile tile : {kLowerLeft, kLowerRight}) set(tile, shape.rows - upper, kFullRow);
    for (const Tile tile : {kLeft, kRight}) set(tile, shape.depth / 2, kFullRow);
    set(kUpper, upper, shape.depth * sizeof(Bf16));
    set(kLower, shape.rows - upper, shape.depth * sizeof(Bf16));
    Tiles::configure(config);
  }

  template <int kFirst, int kSecond>
  static HWY_INLINE void begin(const Rows& start, int row, int column) {
    if (start.data) {
      Tiles::template load<kFirst>(start[row] + column, start.stride * sizeof(float));
      Tiles::template load<kSecond>(start[row] + column + kHalfStrip, start.stride * sizeof(float));
    } else {
      Tiles::template zero<kFirst>();
      Tiles::template zero<kSecond>();
    }
  }

  template <int kFirst, int kSecond>
  static HWY_INLINE void finish(const Rows& out, int row, int column) {
    Tiles::template store<kFirst>(out[row] + column, out.stride * sizeof(float));
    Tiles::template store<kSecond>(out[row] + column + kHalfStrip, out.stride * sizeof(float));
  }

  // Transposes the tile's 32-bit words, four by four.
  static HWY_INLINE void turn_tile(const Bf16* tile, Bf16* columns) {
    const hn::FixedTag<uint32_t, 4> four;
    const auto* from = reinterpret_cast<const uint32_t*>(tile);
    auto* to = reinterpret_cast<uint32_t*>(columns);
    constexpr int kPairs = kTileWidth / 2;
    for (int r = 0; r < kTileRanks; r += 4) {
      for (int pair = 0; pair < kPairs; pair += 4) {
        hn::Vec<decltype(four)> rank[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) rank[i] = hn::LoadU(four, from + (r + i) * kPairs + pair);
        const auto put = [&](int first, auto even_ranks, auto odd_ranks) HWY_ATTR {
          hn::StoreU(hn::InterleaveLower(four, even_ranks, odd_ranks), four, to + first * kStrip + r);
          hn::StoreU(hn::InterleaveUpper(four, even_ranks, odd_ranks), four, to + (first + 1) * kStrip + r);
        };
        put(pair, hn::InterleaveLower(four, rank[0], rank[2]), hn::InterleaveLower(four, rank[1], rank[3]));
        put(pair + 2, hn::InterleaveUpper(four, rank[0], rank[2]),
            hn::InterleaveUpper(four, rank[1], rank[3]));
      }
    }
  }
};
