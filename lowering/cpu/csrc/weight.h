// The experts' weights as a kernel's argument, plain or packed, and the factors of a GEMM.
#pragma once

#include "codes.h"

namespace ep_ops {

// A packed weight as it lies in memory: [e, rows, columns], with each row's codes in order. A value is
// (level - zero_point) * scale * expert_scale. An expert has one expert_scale, or one for each row.
struct Packing {
  Tensor data, scale, zero_point, expert_scale, levels;
  Code code;
  int64_t block_rows, block_columns;
  int64_t pow2;        // a scale that is a byte is e8m0, not e4m3
  int64_t high_first;  // 1 if a byte's earlier code is its high half
  int64_t adds;        // zero_point is an offset: a value is level * scale + zero_point
  int64_t transposed;  // the weight is the transpose of this

  int64_t per_byte() const { return per_word(code) / 4; }
  const Levels& table() const { return *static_cast<const Levels*>(levels.as<void>()); }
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

// Reads one expert's scales and zero points.
class Scales {
 public:
  explicit Scales(const Packed& weight)
      : weight_(weight),
        scale_(weight, weight.all->scale),
        zero_point_(weight, weight.all->zero_point),
        blocks_(weight.all->scale.size[2]),
        adds_(weight.all->adds != 0),
        by_row_(weight.all->expert_scale && weight.all->expert_scale.size[1] > 1) {}

  bool has_offsets() const { return zero_point_.dtype != Dtype::kAbsent; }

  // Of the weight's row i, from block `first` on. Lanes past the row's last block hold anything.
  EP_INLINE Affine at(int64_t i, int64_t first) const {
    const int64_t row = weight_.block_row(i), count = least(blocks_ - first, kLanes);
    Affine affine;
    scale_.read(row, first, count, bit_cast<float*>(&affine.scale), expert_scale(row));
    if (has_offsets()) {
      zero_point_.read(row, first, count, bit_cast<float*>(&affine.offset), adds_ ? 1 : -1);
      if (!adds_) affine.offset *= affine.scale;
    }
    return affine;
  }

  // Of `rows` whole rows from row i on, as [rows, blocks]. It writes up to a vector more.
  void read_rows(int64_t i, int64_t rows, float* scales, float* offsets) const {
    const bool dense = scale_.follows(blocks_) && zero_point_.follows(blocks_);
    const bool in_a_row = dense && weight_.all->block_rows == 1 && !by_row_;
    const int64_t count = in_a_row ? rows * blocks_ : blocks_;
    for (int64_t j = 0; j < (in_a_row ? 1 : rows); ++j) {
      const int64_t row = weight_.block_row(i + j);
      scale_.read(row, 0, count, scales + j * count, expert_scale(row));
      if (has_offsets()) zero_point_.read(row, 0, count, offsets + j * count, adds_ ? 1 : -1);
    }
    for (int64_t j = 0; has_offsets() && !adds_ && j < rows * blocks_; j += kLanes) {
      store(offsets + j, load(offsets + j) * load(scales + j));
    }
  }

  void prefetch_rows(int64_t i, int64_t rows) const {
    const auto first = bit_cast<uintptr_t>(scale_.data) + weight_.block_row(i) * scale_.row_stride;
    for (int64_t at = 0; at < rows * blocks_ * scale_.size; at += kCacheLine) prefetch(first + at);
  }

 private:
  float expert_scale(int64_t row) const {
    const Tensor& part = weight_.all->expert_scale;
    return part ? load<float>(weight_.address(part, by_row_ ? row : 0, 0)) : 1.F;
  }

  struct Part : Matrix {
    Part(const Packed& weight, const Tensor& part)
        : Matrix(part.expert(weight.expert)), size(part.element_size), pow2(weight.all->pow2 != 0) {
      if (part && column_stride == size) end = bit_cast<uintptr_t>(at(part.size[1] - 1, part.size[2]));
    }

    // Whether each row of `blocks` starts where the last one ends.
    bool follows(int64_t blocks) const { return !*this || (column_stride == size && row_stride == blocks * size); }

    // `count` values times `factor`, as whole vectors.
    EP_INLINE void read(int64_t row, int64_t first, int64_t count, float* out, float factor) const {
      const char* const source = data + row * row_stride + first * column_stride;
      const bool inside = bit_cast<uintptr_t>(source) + round_up(count, kLanes) * size <= end;
      inside ? convert(source, count, out, factor) : gather(source, count, out, factor);
    }

    EP_INLINE void convert(const char* source, int64_t count, float* out, float factor) const {
      const auto each = [=](auto read) __attribute__((always_inline)) {
        for (int64_t j = 0; j < count; j += kLanes) store(out + j, read(j) * factor);
      };
      if (size != 1) {
        with_dtype(dtype,
                   [&](auto type) { each([=](int64_t j) { return load_as(type, source + j * float_size(type)); }); });
      } else if (dtype == Dtype::kI8) {
        each([=](int64_t j) { return __builtin_convertvector(on_top(extend_bytes(source + j), 0) >> 24, Vec); });
      } else if (pow2) {
        each([=](int64_t j) { return from_e8m0(extend_bytes(source + j)); });
      } else {
        each([=](int64_t j) {
          const Bits bytes = extend_bytes(source + j);
          return with_e4m3_nans(from_e4m3(bytes, 0) * 256, bytes);
        });
      }
    }

    __attribute__((noinline)) void gather(const char* source, int64_t count, float* out, float factor) const {
      for (int64_t first = 0; first < count; first += kLanes) {
        char raw[sizeof(Vec)] = {};
        for (int64_t i = 0; i < least(count - first, kLanes); ++i) {
          for (int64_t j = 0; j < size; ++j) raw[i * size + j] = source[(first + i) * column_stride + j];
        }
        convert(raw, kLanes, out + first, factor);
      }
    }

    int64_t size;
    bool pow2;
    uintptr_t end = 0;  // of the expert's part, if its rows are dense
  };

  Packed weight_;
  Part scale_, zero_point_;
  int64_t blocks_;
  bool adds_, by_row_;
};

// A factor of a GEMM. A line is a row of the left factor, or a column of the right one.
struct Operand {
  Matrix matrix;
  bool by_depth = false;         // the matrix is [depth, lines], not [lines, depth]
  Packed packed{};               // in place of the matrix
  Dtype rounding = Dtype::kF32;  // an fp32 matrix is rounded to this as it is read

  // A weight [lines, depth], seen so that its rows are dense if either way makes them so.
  static Operand of(const Matrix& weight) {
    const bool transposed = !weight.dense() && weight.transposed().dense();
    return {transposed ? weight.transposed() : weight, transposed};
  }

  Operand from(int64_t line, int64_t depth = 0) const {
    const int64_t row = by_depth ? depth : line, column = by_depth ? line : depth;
    if (packed) return {{}, by_depth, packed.from(row, column)};
    return {matrix.from(row, column), by_depth, {}, rounding};
  }
};

// [e, a, b]. Of a packed weight, `values` has only the sizes.
struct Weight {
  Tensor values;
  Packing packing;

  int64_t size(int dim) const { return values.size[dim]; }

  // An expert as [lines, depth]: itself, or its transpose. Plain fp32 values act as their rounding to `dtype`.
  Operand expert(int64_t index, bool transposed, Dtype dtype = Dtype::kF32) const {
    if (packing.data) return {{}, transposed != (packing.transposed != 0), {&packing, index}};
    Operand operand = Operand::of(transposed ? values.expert(index).transposed() : values.expert(index));
    if (values.dtype == Dtype::kF32) operand.rounding = dtype;
    return operand;
  }
};

}  // namespace ep_ops
