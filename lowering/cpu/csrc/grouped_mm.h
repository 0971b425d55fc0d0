// out[rows of a group] = rows @ weight[group] + bias[group], and zeros past the last group.
#pragma once

#include "blocks.h"
#include "multiply.h"

namespace ep_ops {

struct GroupedMm {
  Policy policy;
  Tensor rows, weight, offsets, bias, out;

  void run() const {
    const int64_t depth = weight.size[1], width = weight.size[2];
    const Groups groups = groups_of(offsets, rows.size[0]);
    Blocks(groups, [&](const Group& group) { return Extent{group.count, width, depth}; }).run([&](const Block& block) {
      const Group& group = block.group;
      const int64_t row = group.start + block.row;
      const Operand right = Operand::of(weight.expert(group.expert).transposed());
      const Method method = policy.for_rows(rows.dtype, right, group.count, depth);
      multiply({{rows.matrix().from(row)}, right, block.rows, depth, block.column, block.columns, method},
               Store(out.matrix().from(row), bias.matrix().from(group.expert)));
    });
    const int64_t used = groups.empty() ? 0 : groups.back().start + groups.back().count;
    const int64_t row_bytes = width * out.element_size;
    over_rows(out.size[0] - used, row_bytes, [&](int64_t first, int64_t end) {
      std::fill_n(out.data + (used + first) * row_bytes, (end - first) * row_bytes, 0);
    });
  }
};

}  // namespace ep_ops
