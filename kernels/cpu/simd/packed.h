// Part of all.h: products with NF4 and FP8 weights.

// A turn of the loops below reads at least one vector of NF4 codes, and at least two inputs' weights.
constexpr int kTurnWeights = std::max(8 * kLanes, 2 * kStrip);
constexpr int kTurnInputs = kTurnWeights / kStrip;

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
#elif HWY_TARGET == HWY_AVX3
  // The table fits one register, and the permutation reads only the low four bits of each lane.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const Pairs codes = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(turn));
    return {_mm512_permutexvar_ps(hn::ShiftRightSame(codes, 4 * vector).raw, load(kNf4Values.data()).raw)};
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
    const auto both = hn::LoadU(bytes, turn + vector / 8 * sizeof(Vec));
    vector %= 8;
    const auto codes = vector < 4 ? hn::And(both, hn::Set(bytes, 15)) : hn::ShiftRight<4>(both);
    const auto low = hn::BitCast(halves, zip(bytes, vector & 2, plane(0, codes), plane(1, codes)));
    const auto high = hn::BitCast(halves, zip(bytes, vector & 2, plane(2, codes), plane(3, codes)));
    return hn::BitCast(kFloats, zip(halves, vector & 1, low, high));
  }
#endif
};

// Each term is decoded only when it is used, since both at once would not fit AVX2's registers.
template <class Codes>
struct Coded {
  const uint8_t* turn;
  int vector;
  Vec scale;
};

template <class Codes>
HWY_INLINE Vec term_of(const Coded<Codes>& weights, int term) {
  return hn::Mul(Codes::value(weights.turn, weights.vector + term * kStripVectors), weights.scale);
}

// Calls sink.take(input, weights) for each pair of a strip's inputs, in order.
template <class Codes, class Sink>
HWY_INLINE void unpack_strip(const std::byte* strip, int inputs, Sink& sink) {
  const auto* at = reinterpret_cast<const uint8_t*>(strip);
  for (int block = 0; block < inputs; block += kPackedBlock) {
    Vec scales[kStripVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kStripVectors; ++v) {
      scales[v] = hn::Mul(load(reinterpret_cast<const float*>(at) + v * kLanes), all(Codes::kScale));
    }
    at += kStrip * sizeof(float);
    for (size_t input = block; input < size_t{kPackedBlock} + block; input += kTurnInputs) {
      prefetch(at + kStreamingDistance, code_bytes(Codes::kPacking, kTurnWeights));
#pragma GCC unroll 2
      for (int first = 0; first < kTurnInputs; first += 2) {
        Coded<Codes> weights[kStripVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kStripVectors; ++v) weights[v] = {at, first * kStripVectors + v, scales[v]};
        sink.take(input + first, weights);
      }
      at += code_bytes(Codes::kPacking, kTurnWeights);
    }
  }
}

template <class Arithmetic, int kRows>
struct SumsOfRows {
  explicit HWY_INLINE SumsOfRows(const Operands& operands) : in(operands) {}

  RowStarts<typename Arithmetic::Operand, kRows> in;
  Sums<kRows, kStripVectors> sums;

  template <class Weights>
  HWY_INLINE void take(size_t input, const Weights (&weights)[kStripVectors]) {
    Arithmetic::template add<kRows, kStripVectors>(sums, in, input, weights);
  }
};

template <class Arithmetic>
struct UnpackedStrip {
  typename Arithmetic::Operand* weights;

  template <class Weights>
  HWY_INLINE void take(size_t input, const Weights (&pair)[kStripVectors]) const {
#pragma GCC unroll 8
    for (int v = 0; v < kStripVectors; ++v) {
      Arithmetic::keep(pair[v], weights + paired_index(input, v * kLanes, kStrip));
    }
  }
};

// The weights go from their codes to the sums without leaving the registers.
template <class Arithmetic, class Codes, int kRows>
HWY_NOINLINE void multiply_codes(const Product& product) {
  if constexpr (kRows > 1) {
    if (product.in.count < kRows) return multiply_codes<Arithmetic, Codes, kRows - 1>(product);
  }
  for (int strip = 0; strip < product.strips; ++strip) {
    SumsOfRows<Arithmetic, kRows> rows(product.in);
    start_sums<kRows, kStripVectors>(rows.sums, product.start, strip * kStrip);
    unpack_strip<Codes>(product.weights + strip * product.strip_bytes, product.inputs, rows);
    store_sums<kRows, kStripVectors>(rows.sums, product.out, strip * kStrip);
  }
}

// More rows than one pass takes share the unpacking, through the cache. Both ways give the same bits.
template <class Unit, class Codes>
void multiply_packed(const Product& product, std::byte* spare) {
  using Arithmetic = typename Unit::Arithmetic;
  if constexpr (Unit::kReadsRegisters) {
    constexpr int kMostRows = std::max(Unit::kOnePassRows, 1);
    if (product.in.count <= kMostRows) return multiply_codes<Arithmetic, Codes, kMostRows>(product);
  }
  auto* unpacked = reinterpret_cast<typename Unit::Operand*>(spare);
  const size_t strip_elements = size_t{kStrip} * product.inputs;
  for (int strip = 0; strip < product.strips; ++strip) {
    UnpackedStrip<Arithmetic> sink{unpacked + strip * strip_elements};
    unpack_strip<Codes>(product.weights + strip * product.strip_bytes, product.inputs, sink);
  }
  const WeightColumns<typename Unit::Operand> columns{unpacked, strip_elements, product.strips,
                                                      product.inputs};
  multiply_groups<Unit>(product.in, columns, product.start, product.out,
                        {product.next, product.strip_bytes, packed_bytes(Codes::kPacking, kTileElements)});
}
