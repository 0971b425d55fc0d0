// The primitives of an activation's code that are no operators, to within a few units in the last place. They keep a
// NaN.
#pragma once

#include "isa.h"

namespace ep_ops {

template <int N>
EP_INLINE Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec value = splat(highest_first[0]);
  EP_UNROLL for (int i = 1; i < N; ++i) value = fma(value, x, splat(highest_first[i]));
  return value;
}

EP_INLINE Vec from_bits(uint32_t bits) { return bit_cast<Vec>(Bits{} + bits); }

EP_INLINE Vec abs(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffffU); }

EP_INLINE Vec at_least(Vec x, Vec bound) { return x < bound ? bound : x; }

EP_INLINE Vec at_most(Vec x, Vec bound) { return x > bound ? bound : x; }

// Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
constexpr float kRounder = 12582912.F;

EP_INLINE Vec floor(Vec x) {
  constexpr float kWhole = 8388608.F;  // from here on, every number is
  const Vec shift = x < 0.F ? splat(-kWhole) : splat(kWhole), nearest = x + shift - shift;
  return ((abs(x) < kWhole) & (x != 0.F)) ? (nearest > x ? nearest - 1.F : nearest) : x;
}

EP_INLINE Vec two_to(Vec n) { return bit_cast<Vec>((bit_cast<Bits>(n + kRounder) + 127U) << 23); }

// 2^(n - 1) * 2 exp(r), with r = x - n ln 2, where n may be 128. It gives zero a little early, and so never a
// subnormal number.
EP_INLINE Vec exp(Vec x) {
  const Vec shifted = fma(x, splat(1.44269504F), splat(kRounder)), n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));
  const Vec series = polynomial(r, {2.F / 5040, 2.F / 720, 2.F / 120, 2.F / 24, 2.F / 6, 1.F, 2.F, 2.F});
  const Vec value = series * bit_cast<Vec>((bit_cast<Bits>(shifted) + 126U) << 23);
  return x < -86.F ? Vec{} : x > 89.F ? splat(__builtin_inff()) : value;
}

// n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n m and m within a factor of sqrt(2) of 1.
EP_INLINE Vec log(Vec x) {
  const Ints subnormal = x < 0x1p-126F;
  const auto bits = bit_cast<Ints>(subnormal ? x * 0x1p24F : x);
  const Ints power = bit_cast<Ints>(bit_cast<Bits>(bits) - 0x3f3504f3U) >> 23;
  const auto m = bit_cast<Vec>(bit_cast<Bits>(bits) - (bit_cast<Bits>(power) << 23));
  const Vec s = (m - 1.F) / (m + 1.F), n = __builtin_convertvector(subnormal ? power - 24 : power, Vec);
  const Vec value = fma(n, splat(0.693147181F), s * polynomial(s * s, {2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3, 2.F}));
  const Vec edge = x == 0.F ? splat(-__builtin_inff()) : x < 0.F ? splat(__builtin_nanf("")) : x;
  return ((x > 0.F) & (x < __builtin_inff())) ? value : edge;
}

// Rare in an activation, and hard to get right for large arguments, so these go lane by lane through the C library.
EP_INLINE Vec sin(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sinf(x[i]);
  return x;
}

EP_INLINE Vec cos(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_cosf(x[i]);
  return x;
}

}  // namespace ep_ops
