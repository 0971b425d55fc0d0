// Each group's rows times its expert's weight: what every such kernel shares, and the one that just stores the result.
#pragma once

#include "blocks.h"
#include "multiply.h"

namespace ep_ops {

// The product a @ weight[group] + narrow @ factor[group]. A kernel is this and an epilogue.
struct GroupedGemm {
  Policy policy;
  Grouping grouping;
  Rows a;
  Weight weight;          // [e, K, N]
  int64_t transposed;     // the weight is [e, N, K] instead
  Tensor narrow, factor;  // LoRA's term, [R, r] and [e, r, N], or absent, which is rank 0

  int64_t depth() const { return weight.size(transposed != 0 ? 2 : 1); }
  int64_t width() const { return weight.size(transposed != 0 ? 1 : 2); }

  // `partner` is as in Product: 0, or F where the columns of gate and up are stacked.
  void multiply_block(const Routes& routes, const Block& block, const Epilogue& epilogue, int64_t partner = 0) const {
    const int64_t expert = block.group.expert;
    const Operand left{routes.matrix(a).from(block.start())};
    const Operand right = weight.expert(expert, transposed == 0, policy.dtype);
    const Method method = policy.for_rows(right, block.group.count, depth());
    const Update update{narrow.matrix().from(block.start()), Operand::of(factor.expert(expert).transposed()),
                        narrow.size[1]};
    multiply({left, right, block.rows, depth(), block.column, block.columns, method, partner, update}, epilogue);
  }

  // Multiplies every block, and finishes it with epilogue_of(block).
  template <class EpilogueOf>
  void run(const Routes& routes, int64_t partner, EpilogueOf epilogue_of) const {
    const auto extent = [&](const Group& group) {
      return Extent{group.count, width() - partner, depth(), partner != 0};
    };
    run_blocks(routes.groups, extent,
               [&](const Block& block) { multiply_block(routes, block, epilogue_of(block), partner); });
  }

  // Writes the rows of a contiguous `out` that no block does. A padding row's token is zeros, so it gets the bias.
  // The rows past the last group get zeros.
  void fill_unrouted(const Routes& routes, const Tensor& bias, const Tensor& out) const {
    int64_t end = 0;
    for (const Group& group : routes.groups) {
      end = grouping.offsets.matrix().integer(group.expert);
      for (int64_t row = group.start + group.count; row < end; ++row) {
        copy(bias.matrix().from(group.expert), out.matrix().from(row), 1, width());
      }
    }
    const int64_t row_bytes = width() * out.element_size;
    zero_rows(out.data + end * row_bytes, out.size[0] - end, row_bytes);
  }
};

// out = the product * scale + bias[group].
struct GroupedMm {
  GroupedGemm gemm;
  double scale;
  Tensor bias, out;
  int64_t all_rows;  // also write the rows that have no route

  void run() const {
    prefer_huge_pages(out);
    const Routes routes(gemm.grouping);
    gemm.run(routes, 0, [&](const Block& block) {
      return Store(out.matrix().from(block.start()), bias.matrix().from(block.group.expert), static_cast<float>(scale));
    });
    if (all_rows != 0) gemm.fill_unrouted(routes, bias, out);
  }
};

}  // namespace ep_ops
