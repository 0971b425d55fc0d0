// A block's GEMM by torch's own bf16 GEMM, for processors with AMX, which these kernels do not program themselves.
// The gathers, the epilogues and the division among threads stay the same.
#pragma once

#include "widen.h"

namespace ep_ops {

using TensorHandle = std::unique_ptr<void, int32_t (*)(void*)>;

// A bf16 tensor [rows, columns] over the memory of `matrix`.
inline TensorHandle torch_view(const Matrix& matrix, int64_t rows, int64_t columns) {
  const int64_t sizes[] = {rows, columns}, strides[] = {matrix.row_stride / 2, matrix.column_stride / 2};
  void* handle = nullptr;
  const int32_t failed =
      torch.from_blob(matrix.data, 2, sizes, strides, 0, torch.dtype_bfloat16(), torch.device_type_cpu(), -1, &handle);
  require(failed == 0, Status::kTorchFailed);
  return {handle, torch.delete_tensor};
}

// A piece of an operand as bf16 [lines, depth]: where it lies if torch can read that, and otherwise in `buffer`.
inline Matrix for_torch(const Operand& operand, int64_t lines, int64_t depth, std::vector<uint16_t>& buffer) {
  Matrix matrix = operand.matrix;
  if (matrix.dtype != Dtype::kBf16 || matrix.gather != nullptr || !matrix.dense()) {
    const int64_t rows = operand.by_depth ? depth : lines, columns = operand.by_depth ? lines : depth;
    buffer.resize(most(static_cast<int64_t>(buffer.size()), rows * columns));
    matrix = dense_matrix(buffer.data(), Dtype::kBf16, columns);
    operand.packed ? widen_into(operand.packed, rows, columns, matrix) : copy(operand.matrix, matrix, rows, columns);
  }
  return operand.by_depth ? matrix.transposed() : matrix;
}

inline void multiply_by_torch(const Product& p, Workspace& space) {
  constexpr int64_t kPiece = 2048;  // bounds the copies. Each piece's sums are rounded to bf16, and added in fp32
  static_assert(int64_t{kBlockRows} * kBlockColumns <= 2 * Workspace::kRowWords);
  thread_local std::vector<uint16_t> left_buffer, right_buffer;
  const Matrix result = dense_matrix(space.rows, Dtype::kBf16, p.count);
  const int64_t halves = p.partner != 0 ? 2 : 1;
  for (int64_t k = 0; k < p.depth; k += kPiece) {
    const int64_t depth = least(kPiece, p.depth - k);
    const TensorHandle left = torch_view(for_torch(p.a.from(0, k), p.rows, depth, left_buffer), p.rows, depth);
    for (int64_t half = 0; half < halves; ++half) {
      const Matrix weight = for_torch(p.b.from(p.column(half), k), p.count, depth, right_buffer);
      const TensorHandle right = torch_view(weight.transposed(), depth, p.count);
      const TensorHandle out = torch_view(result, p.rows, p.count);
      require(torch.mm_out(out.get(), left.get(), right.get()) == 0, Status::kTorchFailed);
      for (int64_t run = half; run < p.runs(); run += halves) {
        for (int64_t i = 0; i < p.rows; ++i) {
          const Row row = result.row(i, p.offset(run), p.width(run));
          float* sums = space.run_sums(run) + i * kStrip;
          for (int64_t j = 0; j < row.size; j += kLanes)
            store(sums + j, k == 0 ? row.get(j) : row.get(j) + load(sums + j));
        }
      }
    }
  }
}

}  // namespace ep_ops
