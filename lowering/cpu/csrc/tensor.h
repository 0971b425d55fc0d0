// Views of the caller's memory, at any stride, read and written as vectors of fp32.
#pragma once

#include <algorithm>
#include <type_traits>

#include "isa.h"

namespace ep_ops {

constexpr int64_t cdiv(int64_t size, int64_t divisor) { return (size + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t size, int64_t multiple) { return cdiv(size, multiple) * multiple; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a < b ? b : a; }

// In the order of library.py.
enum class Dtype : int64_t { kAbsent, kF32, kBf16, kF16, kI32, kI64, kU8, kI8, kOther };

constexpr int64_t float_size(Dtype dtype) { return dtype == Dtype::kF32 ? 4 : 2; }

// Calls body with a floating dtype as a compile-time constant, for loops too hot to ask at each vector.
template <class Body>
EP_INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kF32) {
    body(std::integral_constant<Dtype, Dtype::kF32>{});
  } else if (dtype == Dtype::kBf16) {
    body(std::integral_constant<Dtype, Dtype::kBf16>{});
  } else {
    body(std::integral_constant<Dtype, Dtype::kF16>{});
  }
}

// The nearest bf16, ties to even, in the low half of each word.
EP_INLINE Bits bf16_bits(Vec values) {
  const auto bits = bit_cast<Bits>(values);
  const Bits rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (bits & 0x7fffffffU) > 0x7f800000U ? Bits{} + 0x7fc0U : rounded;  // the carry would turn a NaN into a number
}

EP_INLINE Vec load_as(Dtype dtype, const void* source) {
  if (dtype == Dtype::kF32) return load(source);
  const auto halves = load<Halves>(source);
  return dtype == Dtype::kBf16 ? bit_cast<Vec>(extend(halves) << 16) : from_f16(halves);
}

EP_INLINE void store_as(Dtype dtype, void* target, Vec values) {
  if (dtype == Dtype::kF32) {
    store(target, values);
  } else {
    store(target, dtype == Dtype::kBf16 ? truncate(bf16_bits(values)) : to_f16(values));
  }
}

EP_INLINE Vec rounded_to(Dtype dtype, Vec values) {
  if (dtype == Dtype::kF32) return values;
  return dtype == Dtype::kBf16 ? bit_cast<Vec>(bf16_bits(values) << 16) : from_f16(to_f16(values));
}

// Zeros from lane `count` on.
EP_INLINE Vec first_lanes(Vec values, int64_t count) {
  return bit_cast<Ints>(lanes()) < static_cast<int32_t>(least(count, kLanes)) ? values : Vec{};
}

inline __attribute__((noinline)) Vec load_each(Dtype dtype, const char* data, int64_t stride, int64_t count) {
#if defined(__AVX512F__)
  if (stride == float_size(dtype)) {
    const auto mask = static_cast<__mmask16>((1U << least(count, kLanes)) - 1);
    if (dtype == Dtype::kF32) return _mm512_maskz_loadu_ps(mask, data);
    const __m256i halves = _mm256_maskz_loadu_epi16(mask, data);
    return load_as(dtype, &halves);
  }
#endif
  char packed[sizeof(Vec)] = {};
  for (int64_t i = 0; i < least(count, kLanes); ++i) {
    if (dtype == Dtype::kF32) {
      std::memcpy(packed + 4 * i, data + i * stride, 4);
    } else {
      std::memcpy(packed + 2 * i, data + i * stride, 2);
    }
  }
  return load_as(dtype, packed);
}

inline __attribute__((noinline)) void store_each(Dtype dtype, char* data, int64_t stride, int64_t count, Vec values) {
  char packed[sizeof(Vec)];
  store_as(dtype, packed, values);
  for (int64_t i = 0; i < least(count, kLanes); ++i) {
    std::memcpy(data + i * stride, packed + i * float_size(dtype), float_size(dtype));
  }
}

// `size` floating elements. A load past them gives zeros, and a store past them does nothing.
struct Row {
  char* data = nullptr;
  Dtype dtype = Dtype::kF32;
  int64_t stride = 0;  // bytes
  int64_t size = 0;

  EP_INLINE bool dense() const { return stride == float_size(dtype); }

  EP_INLINE Vec get(int64_t at) const {
    if (__builtin_expect(dense() && at + kLanes <= size, 1)) return load_as(dtype, data + at * stride);
    return at < size ? load_each(dtype, data + at * stride, stride, size - at) : Vec{};
  }

  EP_INLINE void set(int64_t at, Vec values) const {
    if (__builtin_expect(dense() && at + kLanes <= size, 1)) {
      store_as(dtype, data + at * stride, values);
    } else if (at < size) {
      store_each(dtype, data + at * stride, stride, size - at, values);
    }
  }
};

struct Matrix {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  int64_t row_stride = 0, column_stride = 0;  // bytes
  const int32_t* gather = nullptr;            // if set, row i is row gather[i] of the data

  explicit operator bool() const { return dtype != Dtype::kAbsent; }
  bool dense() const { return column_stride == float_size(dtype); }

  EP_INLINE char* at(int64_t row, int64_t column) const {
    return data + (gather != nullptr ? gather[row] : row) * row_stride + column * column_stride;
  }

  // An absent matrix has rows of no elements, which read as zeros.
  EP_INLINE Row row(int64_t row, int64_t first, int64_t count) const {
    return *this ? Row{at(row, first), dtype, column_stride, count} : Row{};
  }

  float scalar(int64_t row, int64_t column) const {
    return dtype == Dtype::kF32 ? load<float>(at(row, column)) : load_each(dtype, at(row, column), 0, 1)[0];
  }

  void set_scalar(int64_t row, int64_t column, float value) const {
    store_each(dtype, at(row, column), 0, 1, splat(value));
  }

  int64_t integer(int64_t row, int64_t column = 0) const {
    return dtype == Dtype::kI32 ? load<int32_t>(at(row, column)) : load<int64_t>(at(row, column));
  }

  Matrix from(int64_t row, int64_t column = 0) const {
    if (gather != nullptr) return {data + column * column_stride, dtype, row_stride, column_stride, gather + row};
    return {at(row, column), dtype, row_stride, column_stride};
  }

  Matrix gathered(const int32_t* rows) const { return {data, dtype, row_stride, column_stride, rows}; }
  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

inline Matrix dense_matrix(void* data, Dtype dtype, int64_t columns) {
  return {static_cast<char*>(data), dtype, columns * float_size(dtype), float_size(dtype)};
}

inline void copy(const Matrix& source, const Matrix& target, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const Row from = source.row(i, 0, columns), to = target.row(i, 0, columns);
    for (int64_t j = 0; j < columns; j += kLanes) to.set(j, from.get(j));
  }
}

// A tensor as library.py describes it. One of fewer than three dimensions has sizes of 1 at the end.
struct Tensor {
  char* data;
  Dtype dtype;
  int64_t element_size;
  int64_t size[3], stride[3];

  explicit operator bool() const { return dtype != Dtype::kAbsent; }
  int64_t bytes() const { return size[0] * size[1] * size[2] * element_size; }
  Matrix matrix() const { return {data, dtype, stride[0] * element_size, stride[1] * element_size}; }

  Matrix expert(int64_t index) const {
    return {data + index * stride[0] * element_size, dtype, stride[1] * element_size, stride[2] * element_size};
  }

  // For results, which are contiguous.
  template <class T>
  T* as() const {
    return bit_cast<T*>(data);
  }
};

}  // namespace ep_ops
