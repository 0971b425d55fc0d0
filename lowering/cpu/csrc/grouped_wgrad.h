// out[group] = a[rows of the group].T @ b[the same rows]. One task owns a block of the result, and adds its rows in
// order.
#pragma once

#include "blocks.h"
#include "multiply.h"

namespace ep_ops {

// Row `origin` of the groups is row 0 of `a` and of `b`.
inline Tasks weight_gradient(const Groups& groups, int64_t origin, Matrix a, Matrix b, Tensor out,
                             const Policy& policy) {
  if (!out) return {};
  if (out.stride[2] != 1 && out.stride[1] == 1) {  // a transposed result is the GEMM with its sides swapped
    std::swap(a, b);
    out = out.transposed();
  }
  const auto extent = [&](const Group& group) { return Extent{out.size[1], out.size[2], group.count}; };
  return block_tasks(groups, extent, [=](const Block& block) {
    const Group& group = block.group;
    const Operand left{a.from(group.start - origin, block.row), true}, right{b.from(group.start - origin), true};
    multiply({left, right, block.rows, group.count, block.column, block.columns, policy.for_many(out.dtype)},
             Store(out.expert(group.expert).from(block.row)));
  });
}

struct GroupedWgrad {
  Policy policy;
  Tensor a, b, offsets, out;

  void run() const {
    prefer_huge_pages({out});
    run_tasks(weight_gradient(groups_of(offsets, a.size[0]), 0, a.matrix(), b.matrix(), out, policy));
  }
};

}  // namespace ep_ops
