// LoRA in the fused layer. A projection's rows first go through one factor, into [rows, r]. Those narrow rows times the
// other factor are then added to the sums of the projection's own GEMM, before its epilogue.
#pragma once

#include "grouped_wgrad.h"
#include "routes.h"

namespace ep_ops {

// One direction of one projection: rows @ first[expert].T * scale @ second[expert].T. Absent factors do nothing.
class LowRank {
 public:
  // `first` is [e, r, depth], and `second` is [e, columns, r].
  LowRank(const Tensor& first, const Tensor& second, double scale, const Policy& policy, const Routes& routes)
      : first_(first),
        second_(second),
        policy_(policy),
        scale_(static_cast<float>(scale)),
        rank_(first ? first.size[1] : 0),
        room_(routes.groups.empty() ? 0 : rank_ * (routes.groups.back().start + routes.groups.back().count)) {}

  // The narrow rows, from `row` on.
  Matrix narrow(int64_t row) const { return dense_matrix(room_.data(), Dtype::kF32, rank_).from(row); }

  // Computes a wave's narrow rows from its own `rows`, which are rounded to `dtype` if that is faster.
  Tasks project(const Wave& wave, const Matrix& rows, Dtype dtype) const {
    if (rank_ == 0) return {};
    const int64_t depth = first_.size[2];
    const auto extent = [&](const Group& group) { return Extent{group.count, rank_, depth}; };
    return block_tasks(wave.groups, extent, [this, start = wave.start, rows, dtype, depth](const Block& block) {
      const int64_t row = block.group.start + block.row;
      const Operand right = Operand::of(first_.expert(block.group.expert));
      const Method method = policy_.for_rows(dtype, right, block.group.count, depth);
      multiply({{rows.from(row - start)}, right, block.rows, depth, block.column, block.columns, method},
               Store(narrow(row), {}, scale_));
    });
  }

  // For a GEMM of `expert`'s rows from `row` on.
  Update update(int64_t expert, int64_t row) const {
    return rank_ == 0 ? Update{} : Update{narrow(row), Operand::of(second_.expert(expert)), rank_};
  }

  // A factor's gradient [e, r, width]: the narrow rows, transposed, times the wave's own `rows`.
  Tasks gradient(const Wave& wave, const Matrix& rows, const Tensor& out) const {
    return weight_gradient(wave.groups, wave.start, narrow(wave.start), rows, out, policy_);
  }

 private:
  Tensor first_, second_;
  const Policy& policy_;
  float scale_;
  int64_t rank_;
  Buffer<float> room_;
};

}  // namespace ep_ops
