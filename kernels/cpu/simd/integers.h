// Part of all.h: products of weights and operands that are both 16-bit integers.
//
// One instruction multiplies twice as many of these as of floats, and a code needs no conversion, so a lone
// row keeps up with memory. A group's sum is exact, and only then is it scaled.

// Each element is off by at most 2^-16 of its group's largest.
inline void integer_operands(const float* in, int width, int group, std::byte* out) {
  constexpr float kLargest = 32767;
  for (const float* end = in + width; in != end; in += group, out += integer_operand_bytes(group, group)) {
    Vec largest = all(1e-30F);
    Vec spoiler = all(0);  // NaN if any element is not finite
    for (int i = 0; i < group; i += kLanes) {
      largest = hn::Max(largest, hn::Abs(load(in + i)));
      spoiler = hn::MulAdd(load(in + i), all(0), spoiler);
    }
    const float unit = hn::GetLane(hn::MaxOfLanes(kFloats, largest)) / kLargest + sum_of(spoiler);
    Vec sum = all(0);
    for (int i = 0; i < group; i += kLanes) {
      const hn::Rebind<int16_t, Floats> halves;
      const auto rounded = hn::NearestInt(hn::Mul(load(in + i), all(1 / unit)));
      hn::StoreU(hn::DemoteTo(halves, rounded), halves,
                 reinterpret_cast<int16_t*>(out + sizeof(IntegerGroup)) + i);
      sum = hn::Add(sum, hn::ConvertTo(kFloats, rounded));
    }
    const IntegerGroup header{unit, sum_of(sum) * unit};
    std::memcpy(out, &header, sizeof header);
  }
}

// Adds the products of both halves of each lane.
HWY_INLINE void add_products(hn::Vec<Integers>& sum, Pairs a, Pairs b) {
#if HWY_TARGET == HWY_SCALAR
  const auto product = [&](int shift) { return int16_t(a.raw >> shift) * int16_t(b.raw >> shift); };
  sum = hn::Add(sum, hn::Set(kIntegers, product(0) + product(16)));
#else
  const hn::Repartition<int16_t, Floats> halves;
  auto odd = hn::Zero(kIntegers);
  const auto even = hn::ReorderWidenMulAccumulate(kIntegers, hn::BitCast(halves, a), hn::BitCast(halves, b),
                                                  hn::Zero(kIntegers), odd);
  sum = hn::Add(sum, hn::RearrangeToOddPlusEven(even, odd));
#endif
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  // Integer sums may be reordered, and GCC would do so until it runs out of registers.
  asm("" : "+v"(sum.raw));
#endif
}

// These loops need two more registers than those for floats: one for the codes' mask, one for each product.
constexpr int kIntegerRows = kHas32Registers ? 8 : 5;

// Adds one group's products to `out`, for kVectors of a strip's vectors from kFirst on.
template <class Decoder, int kRows, int kVectors, int kFirst>
HWY_INLINE void add_group(const RowStarts<std::byte, kRows>& rows, size_t operands_at, const uint8_t* group,
                          Packing packing, ptrdiff_t ahead, const Rows& out) {
  constexpr size_t kTurnBytes = kTurnWeights * Decoder::kPacking.code_bits() / 8;
  hn::Vec<Integers> sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(kIntegers);

  const uint8_t* turn = group + codes_at(packing);
  size_t at = operands_at + sizeof(IntegerGroup);
  constexpr int kStepInputs = Decoder::kPacking == kNvfp4 ? kSmallestGroup : 8;
  for (const size_t end = at + packing.group * sizeof(int16_t); at != end;
       at += kStepInputs * sizeof(int16_t)) {
    if (kFirst == 0) prefetch(turn + ahead, kStepInputs / kTurnInputs * kTurnBytes);
#pragma GCC unroll 8
    for (int input = 0; input < kStepInputs; input += 2) {
      Pairs weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = Decoder::pairs(turn + input / kTurnInputs * kTurnBytes,
                                    input % kTurnInputs / 2 * kStripVectors + kFirst + v);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        uint32_t both;
        std::memcpy(&both, rows.at[row] + at + input * sizeof(int16_t), sizeof both);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) add_products(sums[row][v], hn::Set(kWords, both), weights[v]);
      }
    }
    turn += kStepInputs / kTurnInputs * kTurnBytes;
  }

#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    constexpr bool kShifted = Decoder::kPacking.has_zero_points();
    const Vec scales = load_scales<Decoder>(group, kFirst + v);
    const Vec zero_points = kShifted ? load_zero_points(group, kFirst + v) : all(0);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      IntegerGroup header;
      std::memcpy(&header, rows.at[row] + operands_at, sizeof header);
      const Vec products = hn::Mul(hn::ConvertTo(kFloats, sums[row][v]), all(header.unit));
      float* total = out[row] + (kFirst + v) * kLanes;
      store(hn::MulAdd(kShifted ? hn::NegMulAdd(zero_points, all(header.sum), products) : products, scales,
                       load(total)),
            total);
    }
  }
  if constexpr (kFirst + kVectors < kStripVectors)
    add_group<Decoder, kRows, kVectors, kFirst + kVectors>(rows, operands_at, group, packing, ahead, out);
}

// Adds to `out` the product of some rows and one strip. The codes `ahead` bytes on are fetched meanwhile.
template <class Decoder, int kRows>
HWY_NOINLINE void add_strip(const Operands& in, const uint8_t* strip, int inputs, Packing packing,
                            ptrdiff_t ahead, const Rows out) {
  if constexpr (kRows > 1) {
    if (in.count < kRows) return add_strip<Decoder, kRows - 1>(in, strip, inputs, packing, ahead, out);
  }
  constexpr int kVectors = kRows * kStripVectors <= 2 * kIntegerRows ? kStripVectors : kLanes == 1 ? 8 : 2;
  const RowStarts<std::byte, kRows> rows(in);
  packing = settled<Decoder>(packing);
  const size_t group_bytes = packing.bytes(size_t{kStrip} * packing.group);
  const size_t step = integer_operand_bytes(packing.group, packing.group);
  for (size_t at = 0, end = inputs / packing.group * step; at != end; at += step, strip += group_bytes) {
    prefetch(strip + ahead, codes_at(Decoder::kPacking));
    add_group<Decoder, kRows, kVectors, 0>(rows, at, strip, packing, ahead, out);
  }
}

template <class Decoder>
void multiply_integers(const Product& product, Packing packing) {
  const auto* weights = reinterpret_cast<const uint8_t*>(product.weights);
  const int passes = (product.in.count + kIntegerRows - 1) / kIntegerRows;
  for (int pass = 0; pass < passes; ++pass) {
    const int first = product.in.count * pass / passes;
    const int rows = product.in.count * (pass + 1) / passes - first;
    const Rows out = product.out.slice(first, rows);
    for (int row = 0; row < rows && product.start.data != product.out.data; ++row) {
      for (int i = 0; i < product.strips * kStrip; i += kLanes)
        store(product.start.data ? load(product.start[first + row] + i) : all(0), out[row] + i);
    }
    // The first pass reads from memory, and the last one fetches what the next product will read.
    const ptrdiff_t ahead =
        pass > 0 && pass + 1 == passes ? product.next - product.weights : kStreamingDistance;
    for (int strip = 0; strip < product.strips; ++strip) {
      add_strip<Decoder, kIntegerRows>(product.in.slice(first, rows), weights + strip * product.strip_bytes,
                                       product.inputs, packing, ahead, out.from_column(strip * kStrip));
    }
  }
}
