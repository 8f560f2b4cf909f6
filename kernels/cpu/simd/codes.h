// Part of all.h: packed weights' codes and scales, as vectors.

// A turn of a loop over codes reads at least one vector of 4-bit ones, and at least two inputs' weights.
constexpr int kTurnWeights = std::max(8 * kLanes, 2 * kStrip);
constexpr int kTurnInputs = kTurnWeights / kStrip;

HWY_INLINE Pairs load_words(const uint8_t* from) {
  return hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(from));
}

HWY_INLINE Pairs load_bytes(const uint8_t* from) {
  return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), from));
}

HWY_INLINE Vec to_floats(Pairs integers) {
  return hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), integers));
}

// Each kind of code gives the values of a turn's vectors, divided by kScale.

struct Fp8Codes {
  static constexpr Packing kPacking = kFp8;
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

template <Codes kCodes>
struct TableCodes {
  static constexpr Packing kPacking{kCodes};
  static constexpr float kScale = 1;
  static constexpr CodeTable kTable = table_of(kCodes);

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const int place = code_place(kPacking, 0, vector, kLanes);
    return all(kTable[turn[place / 8] >> place % 8 & 15]);
  }
#elif HWY_TARGET == HWY_AVX3
  // The table fits one register, and the permutation reads only the low four bits of each lane.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    return {
        _mm512_permutexvar_ps(hn::ShiftRightSame(load_words(turn), 4 * vector).raw, load(kTable.data()).raw)};
  }
#else
  using Bytes = hn::Repartition<uint8_t, Floats>;

  // Byte b of each of the 16 values.
  alignas(16) static constexpr auto kPlanes = [] {
    std::array<std::array<uint8_t, 16>, 4> planes{};
    for (int i = 0; i < 64; ++i)
      planes[i / 16][i % 16] = std::bit_cast<uint32_t>(kTable[i % 16]) >> i / 16 * 8;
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
  // work, which the compiler does once. FP4's values have no bits in their low halves.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const Bytes bytes;
    const hn::Repartition<uint16_t, Floats> halves;
    const auto both = hn::LoadU(bytes, turn + vector / 8 * sizeof(Vec));
    vector %= 8;
    const auto codes = vector < 4 ? hn::And(both, hn::Set(bytes, 15)) : hn::ShiftRight<4>(both);
    const auto low = kCodes == Codes::fp4
                         ? hn::Zero(halves)
                         : hn::BitCast(halves, zip(bytes, vector & 2, plane(0, codes), plane(1, codes)));
    const auto high = hn::BitCast(halves, zip(bytes, vector & 2, plane(2, codes), plane(3, codes)));
    return hn::BitCast(kFloats, zip(halves, vector & 1, low, high));
  }
#endif
};

template <int kBits>
struct IntegerCodes {
  static constexpr Packing kPacking = integers(kBits, kLargestGroup);
  static constexpr float kScale = 1;

  // A vector of columns for two inputs, as 16-bit integers.
  static HWY_INLINE Pairs pairs(const uint8_t* turn, int vector) {
    constexpr int kInHalf = 16 / kBits;
    const Pairs words = load_words(turn + vector / kInHalf * sizeof(Pairs));
    return hn::And(hn::ShiftRightSame(words, vector % kInHalf * kBits),
                   hn::Set(kWords, 0x10001 * ((1 << kBits) - 1)));
  }

  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    const int input = vector / kStripVectors;
    const Pairs both = pairs(turn, input / 2 * kStripVectors + vector % kStripVectors);
    return to_floats(input % 2 == 0 ? hn::And(both, hn::Set(kWords, 0xFFFF)) : hn::ShiftRight<16>(both));
  }
};

HWY_INLINE Vec load_scales(ScaleType type, const uint8_t* group, int vector) {
  if (type == ScaleType::f32) return load(reinterpret_cast<const float*>(group) + vector * kLanes);
  if (type == ScaleType::e4m3) return hn::Mul(Fp8Codes::value(group, vector), all(Fp8Codes::kScale));
  if (type == ScaleType::e8m0)
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(load_bytes(group + vector * kLanes)));
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(group) + vector * kLanes;
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), halves));
}

HWY_INLINE Vec load_zero_points(const uint8_t* group, int vector) {
  return to_floats(load_bytes(group + kStrip * sizeof(uint16_t) + vector * kLanes));
}

// Where a group's codes begin.
constexpr size_t codes_at(Packing packing) {
  return kStrip * (packing.scale_bytes() + (packing.has_zero_points() ? 1 : 0));
}
