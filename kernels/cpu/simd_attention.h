// Part of simd.cpp, once for each instruction set: attention over paged keys and values.

constexpr int kMaxHeadSize = 256;

// Rounds as to_bf16 does, into the high half of each word.
HWY_INLINE hn::Vec<hn::RebindToUnsigned<Floats>> round_to_high_halves(Vec x) {
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, hn::IfThenElse(hn::Eq(x, x), x, all(to_float({0x7FC0}))));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  return hn::And(hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7FFF)), hn::Set(words, 0xFFFF0000));
}

inline void store_kv(const float* key, const float* value, int head_size, int token, Bf16* block) {
  const hn::RebindToUnsigned<Floats> words;
  const int half = head_size / 2;
  auto* value_pairs = reinterpret_cast<uint32_t*>(block + value_index(token, 0, head_size));
  for (int i = 0; i < half; i += kLanes) {
    const auto low = hn::ShiftRight<16>(round_to_high_halves(load(value + i)));
    hn::StoreU(hn::Or(low, round_to_high_halves(load(value + half + i))), words, value_pairs + i);
  }
  for (int i = 0; i < head_size; ++i) block[key_index(token, i)] = to_bf16(key[i]);
}

HWY_INLINE const Bf16* kv_block(const QueryGroup& group, int page) {
  return group.block + group.pages[page] * group.page_elements;
}

// Scores every token of the pages [first_page, end_page), written or not.
template <int kRows>
HWY_INLINE void score_keys(const QueryGroup& group, const float* queries, int first_page, int end_page,
                           Rows scores) {
  constexpr int kHalfPage = kPageTokens / 2;
  using Keys = hn::CappedTag<float, kHalfPage>;
  for (int page = first_page; page < end_page; ++page) {
    const Bf16* block = kv_block(group, page);
    // Pages are scattered, so the processor can't guess what comes next: these values and the next keys.
    const Bf16* values = block + value_index(0, 0, group.head_size);
    const Bf16* next_keys = kv_block(group, std::min(page + 1, end_page - 1));
    for (int token = 0; token < kHalfPage; token += hn::MaxLanes(Keys())) {
      PairSums<Keys, kRows> sums;
      sums.start(hn::Zero(Keys()), hn::Zero(Keys()));
      for (size_t i = 0; i < static_cast<size_t>(group.head_size); i += 2) {
        __builtin_prefetch(next_keys + i * kPageTokens);
        __builtin_prefetch(values + i * kPageTokens, 0, 2);
        sums.add(queries + i, kMaxHeadSize, block + i * kPageTokens + token * 2);
        sums.add(queries + i + 1, kMaxHeadSize, block + (i + 1) * kPageTokens + token * 2);
      }
      float* out = scores.data + (page - first_page) * kPageTokens + token;
      sums.store(out, out + kHalfPage, scores.stride);
    }
  }
}

// Turns the scores in [begin, end) into weights and zeroes the others. Returns the sum of the weights.
inline float weigh_scores(float* scores, int width, int begin, int end, float cap) {
  constexpr float kUnseen = -std::numeric_limits<float>::infinity();
  // Starting at the query's own first page makes its sum the same in any group.
  const int first = begin / kPageTokens * kPageTokens;
  if (cap != 0) soft_cap(scores + first, width - first, cap);
  std::fill(scores, scores + first, 0.0F);
  std::fill(scores + first, scores + begin, kUnseen);
  std::fill(scores + end, scores + width, kUnseen);
  return exponentiate(scores + first, width - first, largest(scores + first, width - first), 1,
                      scores + first);
}

// Sums the values at positions [begin, end). The weights start at begin's page.
template <int kRows>
HWY_INLINE void mix_values(const QueryGroup& group, Rows weights, int begin, int end, float* mixed) {
  const int head_size = group.head_size;
  const int first_page = begin / kPageTokens;
  for (int i = 0; i < head_size / 2; i += kLanes) {
    PairSums<Floats, kRows> sums;
    sums.start(all(0), all(0));
    for (int page = first_page; page * kPageTokens < end; ++page) {
      const int first = std::max(begin - page * kPageTokens, 0);
      const int count = std::min(end - page * kPageTokens, kPageTokens) - first;
      const Bf16* pairs = kv_block(group, page) + (kPageTokens + first) * head_size + i * 2;
      const float* column = weights.data + (page - first_page) * kPageTokens + first;
      for (int token = 0; token < count; ++token, pairs += head_size) {
        sums.add(column + token, weights.stride, pairs);
      }
    }
    sums.store(mixed + i, mixed + head_size / 2 + i, kMaxHeadSize);
  }
}

template <int kRows>
HWY_NOINLINE void attend(const QueryGroup& group) {
  if constexpr (kRows > 1) {
    if (group.count < kRows) return attend<kRows - 1>(group);
  }
  const int begin = group.queries[0].begin;
  const int end = group.queries[kRows - 1].end;
  const int first_page = begin / kPageTokens;
  const int end_page = (end + kPageTokens - 1) / kPageTokens;
  const int origin = first_page * kPageTokens;
  const int width = end_page * kPageTokens - origin;
  const Rows scores{group.scores, static_cast<size_t>(width), kRows};

  HWY_ALIGN float heads[kRows][kMaxHeadSize];
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < group.head_size; i += kLanes) {
      store(hn::Mul(load(group.queries[row].in + i), all(group.scale)), heads[row] + i);
    }
  }
  score_keys<kRows>(group, heads[0], first_page, end_page, scores);
  float totals[kRows];
  for (int row = 0; row < kRows; ++row) {
    const QueryGroup::Query& query = group.queries[row];
    totals[row] = weigh_scores(scores[row], width, query.begin - origin, query.end - origin, group.soft_cap);
  }
  mix_values<kRows>(group, scores, begin, end, heads[0]);
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < group.head_size; i += kLanes) {
      store(hn::Mul(load(heads[row] + i), all(1 / totals[row])), group.queries[row].out + i);
    }
  }
}
