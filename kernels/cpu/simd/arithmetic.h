// Part of all.h: the two kinds of arithmetic, in which bf16 weights meet either floats or bf16 values.
// Sums are fp32 in both.

using Words = hn::RebindToUnsigned<Floats>;
using Pairs = hn::Vec<Words>;  // each lane holds two bf16 values
constexpr Words kWords;

HWY_INLINE Pairs load_pairs(const Bf16* from) {
  return hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(from));
}

HWY_INLINE void store_pairs(Pairs pairs, Bf16* to) {
  hn::StoreU(pairs, kWords, reinterpret_cast<uint32_t*>(to));
}

HWY_INLINE Vec half_of(Pairs pairs, int half) {
  return hn::BitCast(kFloats,
                     half == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
}

// A vector of columns has its weights for two terms in one of three forms: bf16 pairs, two vectors of floats,
// or the codes of codes.h.
HWY_INLINE Vec term_of(const Bf16* pairs, int term) { return half_of(load_pairs(pairs), term); }
HWY_INLINE Vec term_of(const float* vectors, int term) { return load(vectors + term * kLanes); }

// Loops over a block of sums are unrolled, so that the block lives in registers.
template <int kRows, int kVectors>
using Sums = Vec[kRows][kVectors];

// If GCC sees how the rows are related, it keeps an address for each row and term, and runs out of registers.
template <class Operand, int kRows>
struct RowStarts {
  explicit HWY_INLINE RowStarts(const Operands& in) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      at[row] = reinterpret_cast<const Operand*>(in.data + row * in.stride_bytes);
      asm("" : "+r"(at[row]));
    }
  }

  const Operand* at[kRows];
};

struct FloatArithmetic {
  using Operand = float;

  static Operands operands(Rows in, int, std::byte*, size_t) {
    return {reinterpret_cast<const std::byte*>(in.data), in.stride * sizeof(float), in.count};
  }

  template <class Weights>
  static HWY_INLINE void keep(const Weights& weights, float* to) {
    store(term_of(weights, 0), to);
    store(term_of(weights, 1), to + kLanes);
  }

  // Adds two terms to each sum: a row's element `first` and its successor, times weights[vector].
  template <int kRows, int kVectors, class Weights>
  static HWY_INLINE void add(Sums<kRows, kVectors>& sums, const RowStarts<float, kRows>& rows, size_t first,
                             const Weights (&weights)[kVectors]) {
#pragma GCC unroll 2
    for (int term = 0; term < 2; ++term) {
      Vec factors[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) factors[v] = term_of(weights[v], term);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) add_to_row(sums[row], (rows.at[row] + first)[term], factors);
    }
  }

  // Adds the products of the next kStep elements to the lanes of each sum.
  static constexpr int kStep = kLanes;
  static HWY_INLINE Vec load_step(const float* in) { return load(in); }
  static HWY_INLINE Vec load_step(const Bf16* weights) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), reinterpret_cast<const uint16_t*>(weights));
    return half_of(hn::PromoteTo(kWords, bits), 0);
  }
  static HWY_INLINE Vec add_step(Vec sum, Vec in, Vec weights) { return hn::MulAdd(in, weights, sum); }

 private:
  template <int kVectors>
  static HWY_INLINE void add_to_row(Vec (&sums)[kVectors], const float& in, const Vec (&factors)[kVectors]) {
#if HWY_TARGET == HWY_AVX2
    if constexpr (kVectors == 2) {
      // Six rows need all 16 registers. Left to itself, GCC moves the sums about and spills some.
      asm("vbroadcastss %2, %%ymm15; vfmadd231ps %%ymm15, %3, %0; vfmadd231ps %%ymm15, %4, %1"
          : "+x"(sums[0].raw), "+x"(sums[1].raw)
          : "m"(in), "x"(factors[0].raw), "x"(factors[1].raw)
          : "xmm15");
      return;
    }
#endif
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] = hn::MulAdd(all(in), factors[v], sums[v]);
  }
};

// The same operations on rounded operands. `Instructions` supplies three:
//   dot(sum, a, b)       adds the products of both halves of each lane
//   round(a, b)          gives all of a and then all of b in bf16
//   round_paired(a, b)   gives lane i of a and of b as the halves of lane i
template <class Instructions>
struct Bf16Arithmetic {
  using Operand = Bf16;

  static Operands operands(Rows in, int width, std::byte* spare, size_t spare_stride_bytes) {
    for (int row = 0; row < in.count; ++row) {
      const float* from = in[row];
      std::byte* to = spare + row * spare_stride_bytes;
      int i = 0;
      for (; i + kStep <= width; i += kStep) {
        store_pairs(Instructions::round(load(from + i), load(from + i + kLanes)),
                    reinterpret_cast<Bf16*>(to) + i);
      }
      for (; i < width; ++i) {
        const Bf16 rounded = to_bf16(from[i]);
        std::memcpy(to + i * sizeof rounded, &rounded, sizeof rounded);
      }
    }
    return {spare, spare_stride_bytes, in.count};
  }

  template <class Weights>
  static HWY_INLINE void keep(const Weights& weights, Bf16* to) {
    store_pairs(pairs_of(weights), to);
  }

  template <int kRows, int kVectors, class Weights>
  static HWY_INLINE void add(Sums<kRows, kVectors>& sums, const RowStarts<Bf16, kRows>& rows, size_t first,
                             const Weights (&weights)[kVectors]) {
    Pairs factors[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) factors[v] = pairs_of(weights[v]);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      uint32_t both;
      std::memcpy(&both, rows.at[row] + first, sizeof both);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = Instructions::dot(sums[row][v], hn::Set(kWords, both), factors[v]);
      }
    }
  }

  static constexpr int kStep = 2 * kLanes;
  static HWY_INLINE Pairs load_step(const Bf16* values) { return load_pairs(values); }
  static HWY_INLINE Vec add_step(Vec sum, Pairs in, Pairs weights) {
    return Instructions::dot(sum, in, weights);
  }

 private:
  static HWY_INLINE Pairs pairs_of(const Bf16* pairs) { return load_pairs(pairs); }
  template <class Weights>
  static HWY_INLINE Pairs pairs_of(const Weights& weights) {
    return Instructions::round_paired(term_of(weights, 0), term_of(weights, 1));
  }
};
