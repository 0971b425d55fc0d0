// Rows into e4m3 and back, for layers with an FP8 recipe. The bytes and scales are those of reference/casts.py.
#pragma once

#include <cmath>

#include "widen.h"

namespace ep_ops {

// The nearest e4m3 of values inside its range, ties to even, in the low byte of each word.
EP_INLINE Bits e4m3_bits(Vec values) {
  const Bits bits = bit_cast<Bits>(values) & 0x7fffffffU;
  const Bits normal = (bits - (120U << 23) + 0x7ffffU + (bits >> 20 & 1U)) >> 20;
  // Adding a number whose last place is the least subnormal makes the adder do the rounding.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Vec>(bits) + 0x1p14F) - bit_cast<uint32_t>(0x1p14F);
  const Bits code = bits > 0x7f800000U ? Bits{} + 0x7fU : bits < (121U << 23) ? subnormal : normal;
  return code | (bit_cast<Bits>(values) >> 24 & 0x80U);
}

// x [rows, columns] -> data and scale, with blocks along the rows.
struct QuantizeRows {
  int64_t block, pow2;
  Tensor x, data, scale;

  void run() const {
    over_rows(x.size[0], 8 * x.size[1], [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        for (int64_t b = 0; b < scale.size[1]; ++b) {
          const Row values = x.matrix().row(i, b * block, least(block, x.size[1] - b * block));
          scale.as<float>()[i * scale.size[1] + b] = quantize(values, data.matrix().at(i, b * block));
        }
      }
    });
  }

  // Returns the scale.
  float quantize(const Row& values, char* out) const {
    constexpr float kLargest = 448;
    Ints sizes{};  // the bits of magnitudes order as those do, with a NaN last
    for (int64_t j = 0; j < values.size; j += kLanes) {
      const Ints size = bit_cast<Ints>(values.get(j)) & 0x7fffffff;
      sizes = size > sizes ? size : sizes;
    }
    int32_t largest = 0;
    for (int i = 0; i < kLanes; ++i) largest = std::max(largest, sizes[i]);
    const auto amax = bit_cast<float>(largest);
    float factor = static_cast<float>(kLargest / std::max<double>(amax, 1e-12)), inverse = 1 / factor;
    if (pow2 != 0) {
      const auto ratio = bit_cast<int32_t>(amax / kLargest);
      const int32_t exponent = ratio <= 0x400000 ? 0 : ((ratio - 1) >> 23) + 1;  // 0x400000 is 2**-127, the least
      factor = bit_cast<float>(static_cast<uint32_t>(254 - exponent) << 23);
      inverse = bit_cast<float>(std::max<uint32_t>(static_cast<uint32_t>(exponent) << 23, 0x400000));
    }
    if (!std::isfinite(amax)) factor = inverse = __builtin_nanf("");
    for (int64_t j = 0; j < values.size; j += kLanes) {
      const Bits codes = e4m3_bits(values.get(j) * factor);
      for (int64_t i = 0; i < least(kLanes, values.size - j); ++i) out[j + i] = static_cast<char>(codes[i]);
    }
    return inverse;
  }
};

// The values of a weight of one expert.
struct Dequantize {
  Weight weight;
  Tensor out;

  void run() const {
    const Packed all = weight.expert(0, false).packed;
    over_rows(out.size[0], 8 * out.size[1], [&](int64_t first, int64_t end) {
      widen_into(all.from(first, 0), end - first, out.size[1], out.matrix().from(first));
    });
  }
};

}  // namespace ep_ops
