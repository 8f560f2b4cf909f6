// Part of all.h: packed weights' codes and scales, as vectors.

// A turn is one round of a loop over codes. It reads at least a vector of 4-bit codes, and at least two
// inputs' weights.
constexpr int kTurnWeights = std::max(8 * kLanes, 2 * kStrip);
constexpr int kTurnInputs = kTurnWeights / kStrip;

using Integers = hn::RebindToSigned<Floats>;
constexpr Integers kIntegers;

HWY_INLINE Pairs load_words(const uint8_t* from) {
  return hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(from));
}

HWY_INLINE Pairs load_bytes(const uint8_t* from) {
  return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), from));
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

// One of the signed 16-bit integers in each lane of a pair of inputs.
template <class Decoder>
HWY_INLINE Vec value_among_pairs(const uint8_t* turn, int vector) {
  const int input = vector / kStripVectors;
  const auto both =
      hn::BitCast(kIntegers, Decoder::pairs(turn, input / 2 * kStripVectors + vector % kStripVectors));
  return hn::ConvertTo(kFloats, hn::ShiftRight<16>(input % 2 == 0 ? hn::ShiftLeft<16>(both) : both));
}

template <Packing kKind>
struct TableCodes {
  static constexpr Packing kPacking = kKind;
  static constexpr CodeTable kTable = table_of(kKind.codes);

#if HWY_TARGET == HWY_SCALAR
  static constexpr float kScale = 1;
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    return all(kTable[turn[vector / 2] >> vector % 2 * 4 & 15]);
  }
#elif HWY_TARGET == HWY_AVX3
  static constexpr float kScale = 1;
  // The table fits one register, and the permutation reads only the low four bits of each lane.
  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    return {
        _mm512_permutexvar_ps(hn::ShiftRightSame(load_words(turn), 4 * vector).raw, load(kTable.data()).raw)};
  }
#else
  static_assert(looks_up_integers(kLanes));
  // The table's values become integers in units of kScale, small enough that a group's sum fits 32 bits.
  // FP4's are exact multiples of a half. NVFP4's small groups leave room to multiply them by 256, which saves
  // looking up a low byte. NF4's are off by under 2^-11 of the largest, less than bf16 rounds a weight by.
  static constexpr float kScale = kKind == kNvfp4 ? 0x1p-9F : kKind == kMxfp4 ? 0.5F : 1.0F / 914;

  // The low and the high byte of each of the 16 integers.
  alignas(16) static constexpr auto kPlanes = [] {
    std::array<std::array<uint8_t, 16>, 2> planes{};
    for (int i = 0; i < 32; ++i) {
      const float steps = kTable[i % 16] / kScale;
      planes[i / 16][i % 16] =
          static_cast<uint16_t>(static_cast<int>(steps + (steps < 0 ? -0.5F : 0.5F))) >> i / 16 * 8;
    }
    return planes;
  }();

  // A vector of columns for two inputs. Two vectors share the look-ups, which the compiler does once.
  static HWY_INLINE Pairs pairs(const uint8_t* turn, int vector) {
    const hn::Repartition<uint8_t, Floats> bytes;
    const Pairs both = load_words(turn + vector / 4 * sizeof(Pairs));
    const auto codes = hn::BitCast(
        bytes, hn::And(hn::ShiftRightSame(both, vector / 2 % 2 * 4), hn::Set(kWords, 0x0F0F0F0F)));
    const auto low = kKind == kNvfp4 ? hn::Zero(bytes)
                                     : hn::TableLookupBytes(hn::LoadDup128(bytes, kPlanes[0].data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(bytes, kPlanes[1].data()), codes);
    return hn::BitCast(kWords, vector % 2 == 0 ? hn::InterleaveLower(bytes, low, high)
                                               : hn::InterleaveUpper(bytes, low, high));
  }

  static HWY_INLINE Vec value(const uint8_t* turn, int vector) {
    return value_among_pairs<TableCodes>(turn, vector);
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
    return value_among_pairs<IntegerCodes>(turn, vector);
  }
};

// The result includes the decoder's kScale.
template <class Decoder>
HWY_INLINE Vec load_scales(const uint8_t* group, int vector) {
  constexpr ScaleType kType = Decoder::kPacking.scale_type;
  Vec scales;
  if constexpr (kType == ScaleType::f32) {
    scales = load(reinterpret_cast<const float*>(group) + vector * kLanes);
  } else if constexpr (kType == ScaleType::e4m3) {
    scales = Fp8Codes::value(group, vector);
  } else if constexpr (kType == ScaleType::e8m0) {
    scales = hn::BitCast(kFloats, hn::ShiftLeft<23>(load_bytes(group + vector * kLanes)));
  } else {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(group) + vector * kLanes;
    scales = hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), halves));
  }
  return hn::Mul(scales, all(Decoder::kScale * (kType == ScaleType::e4m3 ? Fp8Codes::kScale : 1)));
}

HWY_INLINE Vec load_zero_points(const uint8_t* group, int vector) {
  return hn::ConvertTo(
      kFloats, hn::BitCast(kIntegers, load_bytes(group + kStrip * sizeof(uint16_t) + vector * kLanes)));
}

// Lets the compiler treat the packing as a constant, but for the group of integers, which has several sizes.
template <class Decoder>
HWY_INLINE Packing settled(Packing packing) {
  Packing known = Decoder::kPacking;
  if (known.has_zero_points()) known.group = packing.group;
  return known;
}

// Where a group's codes begin.
constexpr size_t codes_at(Packing packing) {
  return kStrip * (packing.scale_bytes() + (packing.has_zero_points() ? 1 : 0));
}
