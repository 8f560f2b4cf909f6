// Each stand-in follows the pseudocode in Intel's manual. What would fault on a processor ends the test.

#include "tests/kernels/cpu/stand_ins/stand_ins.h"

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>

HWY_BEFORE_NAMESPACE();
namespace troupe::kernels::cpu {
namespace {

#include "kernels/cpu/simd/all.h"
#include "kernels/cpu/simd/tile_unit.h"

// All of these instructions take subnormal numbers for zero.
float flushed(float value) { return std::abs(value) < std::numeric_limits<float>::min() ? 0 : value; }

float add_product(float sum, Bf16 a, Bf16 b) {
  return flushed(std::fma(flushed(to_float(a)), flushed(to_float(b)), sum));
}

struct PlainBf16Instructions {
  HWY_NOINLINE static Vec dot(Vec sum, Pairs a, Pairs b) {
    float sums[kLanes];
    Bf16 left[2 * kLanes], right[2 * kLanes];
    store(sum, sums);
    store_pairs(a, left);
    store_pairs(b, right);
    for (int i = 2 * kLanes - 1; i >= 0; --i) sums[i / 2] = add_product(sums[i / 2], left[i], right[i]);
    return load(sums);
  }

  static Pairs round(Vec first, Vec second) { return rounded(first, second, 1, kLanes); }
  static Pairs round_paired(Vec first, Vec second) { return rounded(first, second, 2, 1); }

 private:
  HWY_NOINLINE static Pairs rounded(Vec first, Vec second, int lane_step, int vector_step) {
    float values[2][kLanes];
    store(first, values[0]);
    store(second, values[1]);
    Bf16 out[2 * kLanes];
    for (int vector = 0; vector < 2; ++vector) {
      for (int lane = 0; lane < kLanes; ++lane) {
        out[lane * lane_step + vector * vector_step] = to_bf16(flushed(values[vector][lane]));
      }
    }
    return load_pairs(out);
  }
};

class PlainTiles {
 public:
  static void configure(const TileConfig& config) {
    static_assert(sizeof config == 64);
    require(config.palette == 1 && config.start_row == 0, "palette 1 from its first row");
    require(std::ranges::count(config.reserved, 0) == std::ssize(config.reserved), "reserved bytes of zero");
    for (int index = 0; index < 16; ++index) {
      const int rows = config.rows[index];
      const int row_bytes = config.row_bytes[index];
      require(rows <= (index < kTiles ? 16 : 0) && row_bytes <= 64,
              "eight tiles of up to 16 rows of 64 bytes");
      require((rows == 0) == (row_bytes == 0), "an unused tile to have neither rows nor bytes");
      if (index < kTiles) tiles()[index] = {rows, row_bytes};
    }
  }

  template <int kTile>
  static void load(const void* from, size_t stride) {
    Tile& tile = used(kTile);
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.data[row], static_cast<const std::byte*>(from) + row * stride, tile.row_bytes);
    }
  }

  template <int kTile>
  static void zero() {
    std::memset(used(kTile).data, 0, sizeof Tile::data);
  }

  template <int kTile>
  static void store(void* to, size_t stride) {
    const Tile& tile = used(kTile);
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * stride, tile.data[row], tile.row_bytes);
    }
  }

  template <int kSums, int kRows, int kColumns>
  static void dot() {
    static_assert(kSums != kRows && kSums != kColumns && kRows != kColumns);
    multiply_tiles(used(kSums), used(kRows), used(kColumns));
  }

 private:
  static constexpr int kTiles = 8;

  struct Tile {
    int rows = 0;
    int row_bytes = 0;
    Bf16 data[16][32] = {};
  };

  static void require(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "AMX requires %s\n", what);
    std::abort();
  }

  // Each thread has its own registers, and none before it configures them.
  static Tile* tiles() {
    thread_local Tile all[kTiles];
    return all;
  }

  static Tile& used(int index) {
    Tile& tile = tiles()[index];
    require(tile.rows > 0 && tile.row_bytes % 4 == 0, "a configured tile of whole words");
    return tile;
  }

  HWY_NOINLINE static void multiply_tiles(Tile& sums, const Tile& rows, const Tile& columns) {
    require(
        sums.rows == rows.rows && sums.row_bytes == columns.row_bytes && rows.row_bytes / 4 == columns.rows,
        "shapes that fit a product");
    for (int row = 0; row < sums.rows; ++row) {
      for (int column = 0; column < sums.row_bytes / 4; ++column) {
        // The even and the odd terms are summed apart, from zero.
        float halves[2] = {};
        for (int term = 0; term < 2 * columns.rows; ++term) {
          halves[term % 2] = add_product(halves[term % 2], rows.data[row][term],
                                         columns.data[term / 2][2 * column + term % 2]);
        }
        float sum = 0;
        std::memcpy(&sum, &sums.data[row][2 * column], sizeof sum);
        sum = flushed(flushed(sum) + flushed(halves[0] + halves[1]));
        std::memcpy(&sums.data[row][2 * column], &sum, sizeof sum);
      }
    }
  }
};

using PlainBf16 = Bf16Arithmetic<PlainBf16Instructions>;
constexpr Simd kBf16 = simd_of<VectorUnit<PlainBf16>>("stand-in for AVX512_BF16");
constexpr Simd kAmx = simd_of<TileUnit<PlainTiles, PlainBf16>>("stand-in for AMX");

}  // namespace
}  // namespace troupe::kernels::cpu
HWY_AFTER_NAMESPACE();

std::vector<const troupe::kernels::cpu::Simd*> troupe::kernels::cpu::stand_in_simd() {
  return {&kBf16, &kAmx};
}
