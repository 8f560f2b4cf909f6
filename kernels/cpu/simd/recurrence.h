// Part of all.h: Gated DeltaNet.

inline void convolve(const std::array<const float*, kConvolutionTaps>& inputs, const float* taps,
                     size_t tap_stride, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    Vec sum = all(0);
#pragma GCC unroll 4
    for (int tap = 0; tap < kConvolutionTaps; ++tap)
      sum = hn::MulAdd(load(inputs[tap] + i), load(taps + tap * tap_stride + i), sum);
    store(hn::Mul(sum, sigmoid(sum)), out + i);
  }
}

// The sum of weights[i] * row(i). Eight sums run side by side, since each waits for its last step.
template <class Row>
HWY_INLINE Vec weigh_rows(const float* weights, int rows, const Row& row) {
  constexpr int kSums = 8;
  Vec sums[kSums];
#pragma GCC unroll 8
  for (Vec& sum : sums) sum = all(0);
  for (int first = 0; first < rows; first += kSums) {
#pragma GCC unroll 8
    for (int i = 0; i < kSums; ++i) sums[i] = hn::MulAdd(all(weights[first + i]), row(first + i), sums[i]);
  }
#pragma GCC unroll 7
  for (int i = 1; i < kSums; ++i) sums[0] = hn::Add(sums[0], sums[i]);
  return sums[0];
}

// The columns stay in the nearest cache while all the tokens pass.
inline void delta_rule(const DeltaTokens& tokens, float* state) {
  const int size = tokens.key_size;
  for (int token = 0; token < tokens.out.count; ++token) {
    const float* key = tokens.keys[token];
    const Vec decay = all(tokens.decays[token]);
    for (int column = 0; column < kStateColumns; column += kLanes) {
      float* columns = state + column;
      const Vec recalled = weigh_rows(key, size, [&](int i) { return load(columns + i * kStateColumns); });
      const Vec change = hn::Mul(hn::NegMulAdd(recalled, decay, load(tokens.values[token] + column)),
                                 all(tokens.strengths[token]));
      const auto update = [&](int i) {
        const Vec row = hn::MulAdd(all(key[i]), change, hn::Mul(load(columns + i * kStateColumns), decay));
        store(row, columns + i * kStateColumns);
        return row;
      };
      store(weigh_rows(tokens.queries[token], size, update), tokens.out[token] + column);
    }
  }
}
