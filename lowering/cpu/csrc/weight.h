// The experts' weights as a kernel's argument, plain or packed, and the factors of a GEMM.
#pragma once

#include "codes.h"

namespace ep_ops {

// A packed weight as it lies in memory: [e, rows, columns], with each row's codes in order. A value is
// (level - zero_point) * scale * expert_scale.
struct Packing {
  Tensor data, scale, zero_point, expert_scale, levels;
  Code code;
  int64_t block_rows, block_columns;
  int64_t pow2;        // a scale that is a byte is e8m0, not e4m3
  int64_t high_first;  // 1 if a byte's earlier code is its high half
  int64_t turned;      // the weight is the transpose of this

  int64_t per_byte() const { return per_word(code) / 4; }
};

// A value is level * scale + offset.
struct Affine {
  Vec scale{}, offset{};
};

// One expert of a packed weight, from some row and column on.
struct Packed {
  const Packing* all = nullptr;
  int64_t expert = 0, row = 0, column = 0;

  explicit operator bool() const { return all != nullptr; }
  Packed from(int64_t i, int64_t j) const { return {all, expert, row + i, column + j}; }
  int64_t bytes_for(int64_t columns) const { return all->per_byte() == 2 ? (columns + 1) / 2 : columns; }
  int64_t row_stride() const { return all->data.stride[1]; }
  char* bytes(int64_t i) const { return address(all->data, row + i, bytes_for(column)); }

  // Where row i, and column j, lie among the scales.
  int64_t block_row(int64_t i) const { return all->block_rows == 1 ? row + i : (row + i) / all->block_rows; }
  int64_t block_column(int64_t j) const { return (column + j) / all->block_columns; }

  char* address(const Tensor& part, int64_t i, int64_t j) const {
    return part.data + (expert * part.stride[0] + i * part.stride[1] + j * part.stride[2]) * part.element_size;
  }
};

// Reads one expert's scales and zero points, a vector of blocks at a time.
class Scales {
 public:
  // `unit` is the decoder's.
  Scales(const Packed& weight, float unit)
      : scale_(weight, weight.all->scale),
        zero_point_(weight, weight.all->zero_point),
        blocks_(weight.all->scale.size[2]),
        pow2_(weight.all->pow2 != 0),
        unit_(unit),
        whole_(weight.all->expert_scale ? load<float>(weight.address(weight.all->expert_scale, 0, 0)) : 1.F) {}

  bool has_offsets() const { return zero_point_.dtype != Dtype::kAbsent; }

  // Of a row of blocks, from block `first` on. Zeros past the last.
  EP_INLINE Affine at(int64_t row, int64_t first) const {
    const int64_t count = blocks_ - first;
    Vec scale = read(scale_, row, first, count) * whole_;
    if (count < kLanes) scale = first_lanes(scale, count);
    if (!has_offsets()) return {scale * unit_, Vec{}};
    return {scale * unit_, first_lanes(-read(zero_point_, row, first, count) * scale, count)};
  }

  EP_INLINE void prefetch_row(int64_t row) const {
    prefetch(bit_cast<uintptr_t>(scale_.data) + row * scale_.row_stride);
  }

 private:
  struct Part : Matrix {
    Part(const Packed& weight, const Tensor& part) : Matrix(part.expert(weight.expert)), size(part.element_size) {
      if (part && column_stride == size) {
        last_whole = bit_cast<uintptr_t>(at(part.size[1] - 1, part.size[2])) - kLanes * size;
      }
    }

    int64_t size;
    uintptr_t last_whole = 0;  // the last address at which a whole vector lies inside the expert's part
  };

  EP_INLINE Vec read(const Part& part, int64_t row, int64_t first, int64_t count) const {
    const char* source = part.data + row * part.row_stride + first * part.column_stride;
    Vec gathered;
    if (__builtin_expect(bit_cast<uintptr_t>(source) > part.last_whole, 0)) {
      gathered = gather(part, source, count);
      source = bit_cast<const char*>(&gathered);
    }
    if (part.size != 1) return load_as(part.dtype, source);
    const Bits bytes = extend_bytes(source);
    if (part.dtype == Dtype::kI8) return __builtin_convertvector(on_top(bytes, 0) >> 24, Vec);
    if (!pow2_) return with_e4m3_nans(from_e4m3(on_top(bytes, 0)) * 256, bytes);
    // The least scale, 2**-127, comes as zero: subnormal factors are slow. The greatest byte is a NaN, not an infinity.
    const auto power = bit_cast<Vec>(bytes << 23);
    return fma(power, Vec{}, power);
  }

  static __attribute__((noinline)) Vec gather(const Part& part, const char* source, int64_t count) {
    char raw[sizeof(Vec)] = {};
    for (int64_t i = 0; i < least(count, kLanes); ++i) {
      for (int64_t j = 0; j < part.size; ++j) raw[i * part.size + j] = source[i * part.column_stride + j];
    }
    return load(raw);
  }

  Part scale_, zero_point_;
  int64_t blocks_;
  bool pow2_;
  float unit_, whole_;
};

// A factor of a GEMM. A line is a row of the left factor, or a column of the right one.
struct Operand {
  Matrix matrix;
  bool by_depth = false;  // the matrix is [depth, lines], not [lines, depth]
  Packed packed{};        // in place of the matrix

  // A weight [lines, depth], seen so that its rows are dense if either way makes them so.
  static Operand of(const Matrix& weight) {
    const bool turn = !weight.dense() && weight.transposed().dense();
    return {turn ? weight.transposed() : weight, turn};
  }

  Operand from(int64_t line, int64_t depth = 0) const {
    const int64_t row = by_depth ? depth : line, column = by_depth ? line : depth;
    return packed ? Operand{{}, by_depth, packed.from(row, column)} : Operand{matrix.from(row, column), by_depth};
  }
};

// [e, a, b]. Of a packed weight, `values` has only the sizes.
struct Weight {
  Tensor values;
  Packing packing;

  int64_t size(int dim) const { return values.size[dim]; }

  // An expert as [lines, depth]: itself, or its transpose.
  Operand expert(int64_t index, bool transposed) const {
    if (packing.data) return {{}, transposed != (packing.turned != 0), {&packing, index}};
    return Operand::of(transposed ? values.expert(index).transposed() : values.expert(index));
  }
};

}  // namespace ep_ops
