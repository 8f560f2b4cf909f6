// Part of all.h: products with packed weights, which are decoded into the unit's own operands.

// Each term is decoded only when it is used, since both at once would not fit AVX2's registers.
template <class Decoder>
struct Coded {
  const uint8_t* turn;
  int vector;
  Vec scale;
  Vec zero_point;
};

template <class Decoder>
HWY_INLINE Vec term_of(const Coded<Decoder>& weights, int term) {
  const Vec value = Decoder::value(weights.turn, weights.vector + term * kStripVectors);
  return hn::Mul(Decoder::kPacking.has_zero_points() ? hn::Sub(value, weights.zero_point) : value,
                 weights.scale);
}

// Calls sink.take(input, weights) for each pair of a strip's inputs, in order.
template <class Decoder, class Sink>
HWY_INLINE void unpack_strip(const std::byte* strip, int inputs, Packing packing, Sink& sink) {
  constexpr size_t kTurnBytes = kTurnWeights * Decoder::kPacking.code_bits() / 8;
  const auto* at = reinterpret_cast<const uint8_t*>(strip);
  packing = settled<Decoder>(packing);
  const size_t header_bytes = codes_at(packing);
  for (size_t input = 0; input < static_cast<size_t>(inputs);) {
    Vec scales[kStripVectors];
    Vec zero_points[kStripVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kStripVectors; ++v) {
      scales[v] = load_scales<Decoder>(at, v);
      zero_points[v] = Decoder::kPacking.has_zero_points() ? load_zero_points(at, v) : all(0);
    }
    at += header_bytes;
    for (const size_t end = input + packing.group; input != end; input += kTurnInputs, at += kTurnBytes) {
      prefetch(at + kStreamingDistance, kTurnBytes);
#pragma GCC unroll 2
      for (int first = 0; first < kTurnInputs; first += 2) {
        Coded<Decoder> weights[kStripVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kStripVectors; ++v)
          weights[v] = {at, first * kStripVectors + v, scales[v], zero_points[v]};
        sink.take(input + first, weights);
      }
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
template <class Arithmetic, class Decoder, int kRows>
HWY_NOINLINE void multiply_codes(const Product& product, Packing packing) {
  if constexpr (kRows > 1) {
    if (product.in.count < kRows) return multiply_codes<Arithmetic, Decoder, kRows - 1>(product, packing);
  }
  for (int strip = 0; strip < product.strips; ++strip) {
    SumsOfRows<Arithmetic, kRows> rows(product.in);
    start_sums<kRows, kStripVectors>(rows.sums, product.start, strip * kStrip);
    unpack_strip<Decoder>(product.weights + strip * product.strip_bytes, product.inputs, packing, rows);
    store_sums<kRows, kStripVectors>(rows.sums, product.out, strip * kStrip);
  }
}

// More rows than one pass takes share the unpacking, through the cache. Both ways give the same bits.
template <class Unit, class Decoder>
void multiply_decoded(const Product& product, Packing packing, std::byte* spare) {
  using Arithmetic = typename Unit::Arithmetic;
  if constexpr (Unit::kReadsRegisters) {
    constexpr int kMostRows = std::max(Unit::kOnePassRows, 1);
    if (product.in.count <= kMostRows)
      return multiply_codes<Arithmetic, Decoder, kMostRows>(product, packing);
  }
  auto* unpacked = reinterpret_cast<typename Unit::Operand*>(spare);
  const size_t strip_elements = size_t{kStrip} * product.inputs;
  for (int strip = 0; strip < product.strips; ++strip) {
    UnpackedStrip<Arithmetic> sink{unpacked + strip * strip_elements};
    unpack_strip<Decoder>(product.weights + strip * product.strip_bytes, product.inputs, packing, sink);
  }
  const WeightColumns<typename Unit::Operand> columns{unpacked, strip_elements, product.strips,
                                                      product.inputs};
  multiply_groups<Unit>(product.in, columns, product.start, product.out,
                        {product.next, product.strip_bytes, packing.bytes(kTileElements)});
}

template <class Unit, class Decoder>
void multiply_with(const Product& product, Packing packing, std::byte* spare) {
  if constexpr (Unit::kReadsRegisters && decodes_to_integers(Decoder::kPacking, kLanes)) {
    multiply_integers<Decoder>(product, packing);
  } else {
    multiply_decoded<Unit, Decoder>(product, packing, spare);
  }
}

template <class Unit>
void multiply_packed(const Product& product, Packing packing, std::byte* spare) {
  switch (packing.codes) {
    case Codes::nf4:
      return multiply_with<Unit, TableCodes<kNf4>>(product, packing, spare);
    case Codes::fp4:
      return (packing == kNvfp4 ? multiply_with<Unit, TableCodes<kNvfp4>>
                                : multiply_with<Unit, TableCodes<kMxfp4>>)(product, packing, spare);
    case Codes::int4:
      return multiply_with<Unit, IntegerCodes<4>>(product, packing, spare);
    case Codes::int8:
      return multiply_with<Unit, IntegerCodes<8>>(product, packing, spare);
    case Codes::fp8:
      return multiply_with<Unit, Fp8Codes>(product, packing, spare);
    case Codes::none:
      return multiply<Unit>(product);
  }
}
