// Part of all.h: attention over paged keys and values.
//
// Scores are the product of the queries and the keys, whose terms are a head's elements. The result is the
// product of the scores' weights and the values, whose terms are a page's tokens.

// Rounds as to_bf16 does, into the high half of each lane.
HWY_INLINE Pairs round_to_high_halves(Vec x) {
  const Pairs bits = hn::BitCast(kWords, hn::IfThenElse(hn::Eq(x, x), x, all(to_float({0x7FC0}))));
  const Pairs odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  return hn::And(hn::Add(hn::Add(bits, odd), hn::Set(kWords, 0x7FFF)), hn::Set(kWords, 0xFFFF0000));
}

inline void store_kv(const float* key, const float* value, int head_size, int token, Bf16* block) {
  // Products take whole pages, and an unseen token's weight of zero would not cancel a NaN in its value. So
  // values are always finite: unwritten ones are zero, and an overflow is stored as NaN in the token's key,
  // whose score is masked for the queries that don't see it.
  Bf16* values = block + kPageTokens * head_size;
  if (token == 0) std::fill_n(values, kPageTokens * head_size, Bf16{});

  for (int i = 0; i < head_size; i += kLanes) {
    const Vec rounded = hn::BitCast(kFloats, round_to_high_halves(load(value + i)));
    const Vec spoiler = hn::Sub(rounded, rounded);  // zero, or NaN
    const Pairs kept = hn::BitCast(kWords, hn::IfThenElseZero(hn::Eq(spoiler, spoiler), rounded));
    Bf16* pairs = values + paired_index(token & ~1, i, head_size);
    store_pairs(token % 2 == 0 ? hn::ShiftRight<16>(kept)
                               : hn::Or(hn::And(load_pairs(pairs), hn::Set(kWords, 0xFFFF)), kept),
                pairs);

    HWY_ALIGN uint32_t elements[kLanes];
    hn::Store(hn::ShiftRight<16>(round_to_high_halves(hn::Add(load(key + i), spoiler))), kWords, elements);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      block[paired_index(i + lane, token, kPageTokens)].bits = elements[lane];
    }
  }
}

// The same places hold bytes, and the same rules keep NaN from other tokens.
inline void store_fp8_kv(const float* key, const float* value, int head_size, int token, uint8_t* block) {
  uint8_t* values = block + kPageTokens * head_size;
  if (token == 0) std::fill_n(values, kPageTokens * head_size, 0);
  for (int i = 0; i < head_size; ++i) {
    const uint8_t code = to_fp8(value[i]);
    values[paired_index(token, i, head_size)] = code == kFp8Nan ? 0 : code;
    block[paired_index(i, token, kPageTokens)] = code == kFp8Nan ? kFp8Nan : to_fp8(key[i]);
  }
}

inline void widen_kv(const uint8_t* block, int head_size, Bf16* out) {
#if HWY_TARGET == HWY_SCALAR
  for (size_t i = 0; i < kv_block_elements(head_size); ++i)
    out[i] = to_bf16(block[i] == kFp8Nan ? NAN : fp8_to_float(block[i]));
#else
  const hn::Repartition<int16_t, Floats> halves;
  const auto each = [&](int value) HWY_ATTR { return hn::Set(halves, static_cast<int16_t>(value)); };
  // A normal code needs only a shift and another bias. Subnormal ones are looked up.
  alignas(16) static constexpr auto kSubnormals = [] {
    std::array<uint16_t, 8> bits{};
    for (int code = 0; code < 8; ++code) bits[code] = to_bf16(fp8_to_float(code)).bits;
    return bits;
  }();
  const auto subnormals = hn::LoadDup128(halves, reinterpret_cast<const int16_t*>(kSubnormals.data()));
  for (size_t i = 0; i < kv_block_elements(head_size); i += 2 * kLanes) {
    const auto codes = hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, decltype(halves)>(),
                                                       reinterpret_cast<const int8_t*>(block) + i));
    const auto magnitude = hn::And(codes, each(0x7F));
    const auto normal = hn::Add(hn::ShiftLeft<4>(magnitude), each(120 << 7));
    const auto small =
        hn::TableLookupBytes(subnormals, hn::Add(hn::Mul(magnitude, each(0x202)), each(0x100)));
    const auto bits =
        hn::Or(hn::IfThenElse(hn::Lt(magnitude, each(8)), small, normal), hn::And(codes, each(0x8000)));
    // All ones are a NaN.
    hn::StoreU(hn::Or(bits, hn::VecFromMask(halves, hn::Eq(magnitude, each(kFp8Nan)))), halves,
               reinterpret_cast<int16_t*>(out) + i);
  }
#endif
}

// Pages are scattered, so the processor can't guess which come next. Unlike prefetches, loads are never
// dropped.
inline void fetch_blocks(const SpanQueries& span) {
  constexpr size_t kLineElements = kCacheLine / sizeof(Bf16);
  for (const volatile Bf16* block : span.blocks) {
#pragma GCC unroll 8
    for (size_t i = 0; i < kv_block_elements(span.head_size); i += kLineElements)
      static_cast<void>(+block[i].bits);
  }
}

// Turns the scores that a query sees into weights, and zeroes the others.
inline void weigh_scores(const SpanQueries& span, int query, int width, float* scores, float* gathered) {
  constexpr float kUnseen = -std::numeric_limits<float>::infinity();
  const auto [begin, end] = span.seen[query];
  float most = kUnseen;
  float total = 0;
  if (begin < end) {
    if (span.soft_cap != 0) soft_cap(scores, width, span.soft_cap);
    std::fill(scores, scores + begin, kUnseen);
    std::fill(scores + end, scores + width, kUnseen);
    most = largest(scores, width);
    total = exponentiate(scores, width, most, 1, scores);
  } else {
    std::fill(scores, scores + width, 0.0F);
  }
  gathered[largest_score_at(span.head_size)] = most;
  gathered[total_weight_at(span.head_size)] = total;
}

template <class Unit>
void attend_span(const SpanQueries& span, Rows gathered) {
  constexpr size_t kStride = kSpanKeys + 16;  // the extra cache line spreads the rows over the cache's sets
  HWY_ALIGN float memory[kMaxQueries * kStride];
  const Rows scores{memory, kStride, span.queries.count};
  const int pages = span.blocks.size();
  const int width = (pages * kPageTokens + kStrip - 1) / kStrip * kStrip;

  // A prompt's other groups have just read the same blocks.
  if (scores.count < kMaxQueries) fetch_blocks(span);
  // Every token of the pages is scored, written or not.
  multiply_groups<Unit>(span.queries, KeyColumns{span.blocks.data(), pages, width / kStrip, span.head_size},
                        {}, scores);
  for (int query = 0; query < scores.count; ++query)
    weigh_scores(span, query, width, scores[query], gathered[query]);
  const Operands weights = Unit::Arithmetic::operands(scores, width, reinterpret_cast<std::byte*>(memory),
                                                      kStride * sizeof(float));
  multiply_groups<Unit>(weights,
                        ValueColumns{span.blocks.data(), pages, span.head_size / kStrip, span.head_size}, {},
                        gathered);
}

inline void merge_spans(const float* later, int head_size, float* earlier) {
  const int largest_at = largest_score_at(head_size);
  const int total_at = total_weight_at(head_size);
  if (later[total_at] == 0) return;
  if (earlier[total_at] == 0) {
    std::copy_n(later, gathered_stride(head_size), earlier);
    return;
  }
  // The side with the smaller scores is scaled down to the other's.
  const bool later_is_larger = later[largest_at] > earlier[largest_at];
  const float* larger = later_is_larger ? later : earlier;
  const float* smaller = later_is_larger ? earlier : later;
  const Vec factor = exp_negative(all(smaller[largest_at] - larger[largest_at]));
  for (int i = 0; i < head_size; i += kLanes)
    store(hn::MulAdd(load(smaller + i), factor, load(larger + i)), earlier + i);
  earlier[total_at] = smaller[total_at] * hn::GetLane(factor) + larger[total_at];
  earlier[largest_at] = larger[largest_at];
}
