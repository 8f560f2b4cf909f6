// Part of simd.cpp, once for each instruction set: products with NF4 and FP8 weights.

// A turn of the loops below reads one vector of NF4 codes, and at least one input's weights.
constexpr int kTurnWeights = std::max(8 * kLanes, kStrip);
constexpr int kTurnVectors = kTurnWeights / kLanes;
constexpr int kStripVectors = kStrip / kLanes;

struct Fp8Codes {
  static constexpr Packing kPacking = Packing::fp8;
  static constexpr float kScale = 256;

  // With its exponent in the low four of fp16's five bits, a code is an fp16 of 1/256 its value.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const hn::Rebind<int16_t, Floats> halves;
    const auto* codes = reinterpret_cast<const int8_t*>(turn) + vector * kLanes;
    const auto moved =
        hn::ShiftLeft<7>(hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, Floats>(), codes)));
    const auto bits = hn::And(moved, hn::Set(halves, ~0x4000));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }
};

struct Nf4Codes {
  static constexpr Packing kPacking = Packing::nf4;
  static constexpr float kScale = 1;

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const Nibble place = nf4_place(vector, kLanes);
    return all(kNf4Values[turn[place.byte] >> place.shift & 15]);
  }
#else
  using Bytes = hn::Repartition<uint8_t, Floats>;

  // Byte b of each of the 16 values.
  alignas(16) static constexpr auto kPlanes = [] {
    std::array<std::array<uint8_t, 16>, 4> planes{};
    for (int i = 0; i < 64; ++i)
      planes[i / 16][i % 16] = std::bit_cast<uint32_t>(kNf4Values[i % 16]) >> i / 16 * 8;
    return planes;
  }();

  static HWY_INLINE hn::Vec<Bytes> plane(int byte, hn::Vec<Bytes> codes) {
    return hn::TableLookupBytes(hn::LoadDup128(Bytes(), kPlanes[byte].data()), codes);
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> zip(D d, bool upper, hn::Vec<D> a, hn::Vec<D> b) {
    return upper ? hn::InterleaveUpper(d, a, b) : hn::InterleaveLower(d, a, b);
  }

  // Looks up each byte of the floats, then puts them together. The vectors of a turn share most of this
  // work, which the compiler does once.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const Bytes bytes;
    const hn::Repartition<uint16_t, Floats> halves;
    const auto both = hn::LoadU(bytes, turn);
    const auto codes = vector < 4 ? hn::And(both, hn::Set(bytes, 15)) : hn::ShiftRight<4>(both);
    const auto low = hn::BitCast(halves, zip(bytes, vector & 2, plane(0, codes), plane(1, codes)));
    const auto high = hn::BitCast(halves, zip(bytes, vector & 2, plane(2, codes), plane(3, codes)));
    return hn::BitCast(kFloats, zip(halves, vector & 1, low, high));
  }
#endif
};

// Calls sink.take(input, vector of the strip, weights) for all of a strip's weights, in order.
template <class Codes, class Sink>
HWY_INLINE void unpack_strip(const uint8_t* strip, int inputs, Sink& sink) {
  for (int block = 0; block < inputs; block += kPackedBlock) {
    Vec scales[kStripVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kStripVectors; ++v) {
      scales[v] = hn::Mul(load(reinterpret_cast<const float*>(strip) + v * kLanes), all(Codes::kScale));
    }
    strip += kStrip * sizeof(float);
    for (size_t input = block; input < size_t{kPackedBlock} + block; input += kTurnWeights / kStrip) {
      __builtin_prefetch(strip + kStreamingDistance);
#pragma GCC unroll 8
      for (int v = 0; v < kTurnVectors; ++v) {
        const Vec weights = hn::Mul(Codes::value(strip, v), scales[v % kStripVectors]);
        sink.take(input + v / kStripVectors, v % kStripVectors, weights);
      }
      strip += code_bytes(Codes::kPacking, kTurnWeights);
    }
  }
}

struct RowProduct {
  const float* row;
  Vec sums[kStripVectors];

  HWY_INLINE void take(size_t input, int v, Vec weights) {
    sums[v] = hn::MulAdd(all(row[input]), weights, sums[v]);
  }
};

struct WidePanels {
  float* panels;
  size_t inputs;

  HWY_INLINE void take(size_t input, int v, Vec weights) const {
    store(weights, panels + (v / 2 * inputs + input) * kPanel + v % 2 * kLanes);
  }
};

template <class Codes>
void multiply_packed(const float* in, int inputs, const uint8_t* strip, const float* bias, Rows out,
                     float* spare) {
  if (out.count > 1) {
    WidePanels wide{spare, static_cast<size_t>(inputs)};
    unpack_strip<Codes>(strip, inputs, wide);
    return multiply_panels(in, inputs, spare, bias, out,
                           strip + packed_bytes(Codes::kPacking, kStrip * inputs),
                           packed_bytes(Codes::kPacking, kPanel * inputs));
  }
  RowProduct product;
  product.row = in;
#pragma GCC unroll 8
  for (int v = 0; v < kStripVectors; ++v) product.sums[v] = bias ? load(bias + v * kLanes) : all(0);
  unpack_strip<Codes>(strip, inputs, product);
#pragma GCC unroll 8
  for (int v = 0; v < kStripVectors; ++v) store(product.sums[v], out.data + v * kLanes);
}
