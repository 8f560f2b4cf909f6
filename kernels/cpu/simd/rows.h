// Part of all.h: functions of one row.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kFloats, to); }
HWY_INLINE Vec all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float sum_of(Vec value) { return hn::GetLane(hn::SumOfLanes(kFloats, value)); }

// e^x for x <= 0, within 3e-7 of its value. Highway's own turns NaN into 0, which would hide a failed row.
HWY_INLINE Vec exp_negative(Vec x) {
  const hn::RebindToUnsigned<Floats> words;
  // Adding this leaves the nearest integer, with the exponent's bias, in the low bits.
  const Vec rounder = all(0x1.8p23F + 127);
  const Vec rounded = hn::MulAdd(x, all(1.44269504F), rounder);
  const Vec n = hn::Sub(rounded, rounder);
  // x - n ln 2, with ln 2 in two parts, of which the first multiplies exactly
  const Vec r = hn::MulAdd(n, all(2.12194440e-4F), hn::MulAdd(n, all(-0.693359375F), x));
  Vec series = all(1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, all(term));
  }
  const Vec power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(words, rounded)));
  return hn::IfThenZeroElse(hn::Lt(x, all(-80)), hn::Mul(series, power));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, all(0)), e, all(1)), hn::Add(all(1), e));
}

// The normal distribution's integral, by Abramowitz and Stegun's 7.1.26: within 1e-7.
HWY_INLINE Vec normal_integral(Vec x) {
  const Vec z = hn::Mul(hn::Abs(x), all(0.70710678F));
  const Vec t = hn::Div(all(1), hn::MulAdd(z, all(0.3275911F), all(1)));
  Vec series = all(1.061405429F);
#pragma GCC unroll 5
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F}) {
    series = hn::MulAdd(series, t, all(term));
  }
  const Vec tail = hn::Mul(hn::Mul(series, all(0.5F)), exp_negative(hn::Neg(hn::Mul(z, z))));
  return hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail));
}

// Each activation is x times this.
HWY_INLINE Vec gate(Activation function, Vec x) {
  if (function == Activation::silu) return sigmoid(x);
  if (function == Activation::gelu) return normal_integral(x);
  // (1 + tanh u) / 2 = sigmoid 2u
  const Vec cubic = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), all(0.044715F), all(1)));
  return sigmoid(hn::Mul(cubic, all(2 * 0.79788456F)));
}

inline void activate(Activation function, const float* in, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = load(in + i);
    const Vec y = hn::Mul(x, gate(function, x));
    store(up ? hn::Mul(y, load(up + i)) : y, out + i);
  }
}

inline void apply_gates(const float* gates, int width, float* row) {
  for (int i = 0; i < width; i += kLanes) store(hn::Mul(load(row + i), sigmoid(load(gates + i))), row + i);
}

inline void activate_clamped(const float* gate, const float* up, int width, float limit, float sharpness,
                             float* out) {
  // Unlike Min, it keeps NaN.
  const auto at_most_limit = [&](Vec x) { return hn::IfThenElse(hn::Gt(x, all(limit)), all(limit), x); };
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = at_most_limit(load(gate + i));
    const Vec factor = hn::Sub(all(1), at_most_limit(hn::Neg(at_most_limit(load(up + i)))));
    store(hn::Mul(factor, hn::Mul(x, sigmoid(hn::Mul(x, all(sharpness))))), out + i);
  }
}

inline void add_scaled(const float* in, int width, float factor, float* sum) {
  for (int i = 0; i < width; i += kLanes)
    store(hn::MulAdd(load(in + i), all(factor), load(sum + i)), sum + i);
}

inline void soft_cap(float* row, int width, float cap) {
  for (int i = 0; i < width; i += kLanes) {
    store(hn::MulSub(sigmoid(hn::Mul(load(row + i), all(2 / cap))), all(2 * cap), all(cap)), row + i);
  }
}

inline void scale(const float* in, int width, float factor, float* out) {
  for (int i = 0; i < width; i += kLanes) store(hn::Mul(load(in + i), all(factor)), out + i);
}

inline void scale_and_shift(float* row, int width, const float* gain, const float* shift) {
  for (int i = 0; i < width; i += kLanes) {
    Vec x = load(row + i);
    if (gain) x = hn::Mul(x, load(gain + i));
    if (shift) x = hn::Add(x, load(shift + i));
    store(x, row + i);
  }
}

inline void normalize(const float* in, int width, NormKind kind, float epsilon, const float* weight,
                      const float* bias, float* out) {
  Vec mean = all(0);
  if (kind == NormKind::layer) {
    for (int i = 0; i < width; i += kLanes) mean = hn::Add(mean, load(in + i));
    mean = all(sum_of(mean) / width);
  }
  Vec squares = all(0);
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = hn::Sub(load(in + i), mean);
    squares = hn::MulAdd(x, x, squares);
  }
  const Vec factor = all(1 / std::sqrt(sum_of(squares) / width + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = hn::Mul(hn::Mul(hn::Sub(load(in + i), mean), factor), load(weight + i));
    store(bias ? hn::Add(x, load(bias + i)) : x, out + i);
  }
}

template <class D>
HWY_INLINE void rotate_lanes(D d, float* first, float* second, const float* cosines, const float* sines) {
  const auto x = hn::LoadU(d, first);
  const auto y = hn::LoadU(d, second);
  const auto cosine = hn::LoadU(d, cosines);
  const auto sine = hn::LoadU(d, sines);
  hn::StoreU(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), d, first);
  hn::StoreU(hn::MulAdd(x, sine, hn::Mul(y, cosine)), d, second);
}

inline void rotate(float* head, int half, const float* cosines, const float* sines) {
  int i = 0;
  for (; i + kLanes <= half; i += kLanes)
    rotate_lanes(kFloats, head + i, head + half + i, cosines + i, sines + i);
  for (; i < half; ++i)
    rotate_lanes(hn::CappedTag<float, 1>(), head + i, head + half + i, cosines + i, sines + i);
}

inline float largest(const float* row, int width) {
  Vec most = load(row);
  for (int i = kLanes; i < width; i += kLanes) most = hn::Max(most, load(row + i));
  return hn::GetLane(hn::MaxOfLanes(kFloats, most));
}

inline float exponentiate(const float* in, int width, float largest, float factor, float* out) {
  // Two levels of sums keep the error small over a vocabulary.
  constexpr int kRun = 1024;
  Vec total = all(0);
  for (int run = 0; run < width; run += kRun) {
    Vec sum = all(0);
    for (int i = run; i < std::min(width, run + kRun); i += kLanes) {
      const Vec e = exp_negative(hn::Mul(hn::Sub(load(in + i), all(largest)), all(factor)));
      store(e, out + i);
      sum = hn::Add(sum, e);
    }
    total = hn::Add(total, sum);
  }
  return sum_of(total);
}
