// Matrices into e4m3 and back, for layers with an FP8 recipe. The bytes and scales are those of reference/casts.py.
#pragma once

#include <array>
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

// The low byte of each word, at the start of the vector.
EP_INLINE Bits low_bytes(Bits words) {
  return bit_cast<Bits>(permute(bit_cast<Vec>(shuffle_bytes(words, Bits{} + 0x0c080400U)), lanes() * 4 % kLanes));
}

// x [e, rows, columns] -> contiguous data and scale, in blocks of any shape.
struct Quantize {
  int64_t block_rows, block_columns, pow2;
  Tensor x, data, scale;

  // A piece is one row of blocks, or as many of those as stay in the cache between the two passes.
  void run() const {
    const int64_t blocks = most(most(65536 / block_rows, 256) / block_columns, 1), across = cdiv(scale.size[2], blocks);
    const int64_t width = least(blocks * block_columns, x.size[2]), pieces = x.size[0] * scale.size[1] * across;
    over_rows(pieces, 8 * least(block_rows, x.size[1]) * width, [&](int64_t first, int64_t end) {
      std::vector<float> sizes(width + kLanes), factors(width + kLanes);
      for (int64_t i = first; i < end; ++i) {
        const int64_t expert = i / across / scale.size[1], down = i / across % scale.size[1],
                      block = i % across * blocks;
        const int64_t row = down * block_rows, column = block * block_columns;
        const Matrix source = x.expert(expert).from(row, column), out = data.expert(expert).from(row, column);
        const int64_t rows = least(block_rows, x.size[1] - row), columns = least(width, x.size[2] - column);
        each_vector(source, rows, columns, [to = sizes.data()](int64_t i, int64_t j, Vec values) {
          store(to + j, larger(values, i == 0 ? Vec{} : load(to + j)));
        });
        choose_scales(sizes.data(), columns, factors.data(), scale.expert(expert).from(down, block));
        each_vector(source, rows, columns, [out, columns, by = factors.data()](int64_t i, int64_t j, Vec values) {
          const Bits codes = low_bytes(e4m3_bits(values * load(by + j)));
          char* const target = out.data + i * out.row_stride + j;
          j + kLanes <= columns ? std::memcpy(target, &codes, kLanes) : std::memcpy(target, &codes, columns - j);
        });
      }
    });
  }

  template <class Body>
  static EP_INLINE void each_vector(const Matrix source, int64_t rows, int64_t columns, Body body) {
    with_dtype(
        source.dtype, [&](auto dtype) __attribute__((always_inline)) {
          for (int64_t i = 0; i < rows; ++i) {
            const Row row{source.at(i, 0), dtype, source.column_stride, columns};
            for (int64_t j = 0; j < columns; j += kLanes) body(i, j, row.get(j));
          }
        });
  }

  // The larger of a value's magnitude and `size`. The bits of magnitudes order as those do, with a NaN last.
  static EP_INLINE Vec larger(Vec values, Vec size) {
    const Ints magnitude = bit_cast<Ints>(values) & 0x7fffffff;
    return magnitude > bit_cast<Ints>(size) ? bit_cast<Vec>(magnitude) : size;
  }

  // From each column's largest magnitude, each column's factor and each block's scale.
  void choose_scales(const float* sizes, int64_t columns, float* factors, const Matrix& scales) const {
    for (int64_t first = 0, block = 0; first < columns; first += block_columns, ++block) {
      const int64_t end = least(first + block_columns, columns);
      Vec size{};
      for (int64_t j = first; j < end; j += kLanes) size = larger(first_lanes(load(sizes + j), end - j), size);
      for (uint32_t step = kLanes / 2; step > 0; step /= 2) size = larger(permute(size, lanes() ^ step), size);
      const auto [factor, inverse] = factor_and_scale(size[0]);
      for (int64_t j = first; j < end; j += kLanes) store(factors + j, splat(factor));
      store(scales.at(0, block), inverse);
    }
  }

  std::array<float, 2> factor_and_scale(float amax) const {
    constexpr float kLargest = 448;
    if (!std::isfinite(amax)) return {__builtin_nanf(""), __builtin_nanf("")};
    if (pow2 == 0) {
      const auto factor = static_cast<float>(kLargest / std::max<double>(amax, 1e-12));
      return {factor, 1 / factor};
    }
    const auto ratio = bit_cast<int32_t>(amax / kLargest);
    const uint32_t exponent = ratio <= 0x400000 ? 0 : ((ratio - 1) >> 23) + 1;  // 0x400000 is 2**-127, the least
    return {bit_cast<float>((254 - exponent) << 23), bit_cast<float>(std::max<uint32_t>(exponent << 23, 0x400000))};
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
