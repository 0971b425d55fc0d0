// Elementary functions of vectors, to within a few units in the last place. They keep a NaN.
#pragma once

#include <limits>

#include "isa.h"

namespace ep_ops {

template <int N>
EP_INLINE Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec value = splat(highest_first[0]);
  EP_UNROLL for (int i = 1; i < N; ++i) value = fma(value, x, splat(highest_first[i]));
  return value;
}

EP_INLINE Vec abs(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffffU); }

// 2^n exp(r), with r = x - n ln 2. It gives zero and infinity a little early, and so never a subnormal number.
EP_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 12582912.F;  // adding 1.5 * 2^23 leaves the nearest integer in the lowest bits
  const Vec shifted = fma(x, splat(1.44269504F), splat(kRounder)), n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));
  const Vec series = polynomial(r, {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F});
  const Vec value = series * bit_cast<Vec>((bit_cast<Bits>(shifted) + 127U) << 23);
  return x < -86.F ? Vec{} : x > 86.F ? splat(std::numeric_limits<float>::infinity()) : value;
}

EP_INLINE Vec sigmoid(Vec x) { return 1.F / (1.F + exp(-x)); }

// The standard normal distribution function, by the Chebyshev fit of erfc in Numerical Recipes. Its error is relative,
// so the lower tail keeps its digits.
EP_INLINE Vec normal_cdf(Vec x) {
  const Vec z = abs(x) * 0.70710678F, t = 1.F / fma(z, splat(0.5F), splat(1.F));
  const Vec fit = polynomial(t, {0.17087277F, -0.82215223F, 1.48851587F, -1.13520398F, 0.27886807F, -0.18628806F,
                                 0.09678418F, 0.37409196F, 1.00002368F, -1.26551223F});
  const Vec tail = 0.5F * t * exp(fma(-z, z, fit));
  return x < 0.F ? tail : 1.F - tail;
}

}  // namespace ep_ops
