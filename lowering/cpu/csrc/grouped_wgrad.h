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
  int64_t add;  // add the sums to out, and leave the groups that have no rows alone
  double scale;

  void run() const {
    if (add == 0) prefer_huge_pages(out);
    const Routes routes(grouping);
    const auto extent = [&](const Group& group) {
      return Extent{add != 0 && group.count == 0 ? 0 : out.size[1], out.size[2], group.count};
    };
    run_blocks(routes.groups, extent, [&](const Block& block) {
      const Group& group = block.group;
      const Operand left{routes.matrix(a).from(group.start, block.row), true};
      const Operand right{routes.matrix(b).from(group.start), true};
      multiply({left, right, block.rows, group.count, block.column, block.columns, policy.for_many()},
               Store(out.expert(group.expert).from(block.row), {}, static_cast<float>(scale), add != 0));
    });
  }
};

}  // namespace ep_ops
