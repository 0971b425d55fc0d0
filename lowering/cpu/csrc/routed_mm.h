// The fused layer's three kinds of GEMM, each on its own, for any code between them.
#pragma once

#include "grouped_wgrad.h"
#include "token_sums.h"

namespace ep_ops {

struct Plan {
  Tensor counts, offsets, row_of_route, route_of_row;

  Routes routes(const Tensor& topk_weights) const {
    Tensor table = topk_weights;
    if (!table) {
      static float one = 1.F;
      table = {bit_cast<char*>(&one), Dtype::kF32, 4, {row_of_route.size[0], row_of_route.size[1], 1}, {0, 0, 0}};
    }
    return {table, counts, offsets, route_of_row, 0};
  }
};

// out = each row's token @ weight[group] + bias[group]. A padding row's token is zeros.
struct GatherMm {
  Policy policy;
  Plan plan;
  Weight weight;
  Tensor tokens, bias, out;

  void run() const {
    prefer_huge_pages({out});
    const int64_t depth = weight.size(1), width = weight.size(2);
    const Routes routes = plan.routes({});
    const auto extent = [&](const Group& group) { return Extent{group.count, width, depth}; };
    run_tasks(block_tasks(routes.groups, extent, [&](const Block& block) {
      const Group& group = block.group;
      const int64_t row = group.start + block.row;
      const Operand left{tokens.matrix().gathered(&routes.tokens[row])};
      const Operand right = weight.expert(group.expert, true);
      const Method method = policy.for_rows(tokens.dtype, right, group.count, depth);
      multiply({left, right, block.rows, depth, block.column, block.columns, method},
               Store(out.matrix().from(row), bias.matrix().from(group.expert)));
    }));
    int64_t end = 0;
    for (const Group& group : routes.groups) {
      end = plan.offsets.matrix().integer(group.expert);
      for (int64_t row = group.start + group.count; row < end; ++row) {
        copy(bias.matrix().from(group.expert), out.matrix().from(row), 1, width);
      }
    }
    zero_rows(out.data + end * width * out.element_size, out.size[0] - end, width * out.element_size);
  }
};

// out = the sum over each token's rows of (row @ weight[group] + bias[group]) * its routing weight.
struct CombineMm {
  Policy policy;
  Plan plan;
  Weight weight;
  Tensor rows, bias, topk_weights, out;

  void run() const {
    prefer_huge_pages({out});
    const Routes routes = plan.routes(topk_weights);
    const TokenSums sums(out, routes, policy);
    for (const Wave& wave : routes.waves) {
      run_tasks(sums.add(wave, rows.matrix().from(wave.start), {weight, true}, bias.matrix(), routes.scales.data()));
    }
    sums.finish();
  }
};

// out[group] = the tokens of the group's rows, transposed, @ rows[the same].
struct GatherWgrad {
  Policy policy;
  Plan plan;
  Tensor tokens, rows, out;

  void run() const {
    prefer_huge_pages({out});
    const Routes routes = plan.routes({});
    run_tasks(
        weight_gradient(routes.groups, 0, tokens.matrix().gathered(routes.tokens.data()), rows.matrix(), out, policy));
  }
};

}  // namespace ep_ops
