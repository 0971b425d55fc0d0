// out[group] = a[rows of the group].T @ b[the same rows]. One task owns a block of the result, and adds its rows in
// order.
#pragma once

#include "blocks.h"
#include "multiply.h"

namespace ep_ops {

struct GroupedWgrad {
  Policy policy;
  Grouping grouping;
  Rows a, b;
  Tensor out;

  void run() const {
    prefer_huge_pages(out);
    const Routes routes(grouping);
    const auto extent = [&](const Group& group) { return Extent{out.size[1], out.size[2], group.count}; };
    run_blocks(routes.groups, extent, [&](const Block& block) {
      const Group& group = block.group;
      const Operand left{routes.matrix(a).from(group.start, block.row), true};
      const Operand right{routes.matrix(b).from(group.start), true};
      multiply({left, right, block.rows, group.count, block.column, block.columns, policy.for_many()},
               Store(out.expert(group.expert).from(block.row)));
    });
  }
};

}  // namespace ep_ops
