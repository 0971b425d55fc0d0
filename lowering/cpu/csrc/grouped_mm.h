// out[rows of a group] = rows @ weight[group] + bias[group], and zeros past the last group.
#pragma once

#include "blocks.h"
#include "multiply.h"

namespace ep_ops {

struct GroupedMm {
  Policy policy;
  Weight weight;
  Tensor rows, offsets, bias, out;

  void run() const {
    prefer_huge_pages({out});
    const int64_t depth = weight.size(1), width = weight.size(2);
    const Groups groups = groups_of(offsets, rows.size[0]);
    const auto extent = [&](const Group& group) { return Extent{group.count, width, depth}; };
    run_tasks(block_tasks(groups, extent, [&](const Block& block) {
      const Group& group = block.group;
      const int64_t row = group.start + block.row;
      const Operand right = weight.expert(group.expert, true);
      const Method method = policy.for_rows(rows.dtype, right, group.count, depth);
      multiply({{rows.matrix().from(row)}, right, block.rows, depth, block.column, block.columns, method},
               Store(out.matrix().from(row), bias.matrix().from(group.expert)));
    }));
    const int64_t used = groups.empty() ? 0 : groups.back().start + groups.back().count;
    const int64_t row_bytes = width * out.element_size;
    zero_rows(out.data + used * row_bytes, out.size[0] - used, row_bytes);
  }
};

}  // namespace ep_ops
