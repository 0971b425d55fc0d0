// The GEMM whose rows are added straight into their tokens: the layer's result, and the tokens' gradient.
//
// A task owns some columns of some tokens, and goes through the experts in order. So there are no atomics and no copy
// of the result for each thread, and a token's terms are added in the same order in any batch.
#pragma once

#include "grouped_mm.h"

namespace ep_ops {

// totals += (sums + bias) * scale, with a scale for each row.
class Accumulate final : public Epilogue {
 public:
  Accumulate(const Matrix& totals, const Matrix& bias, const float* scales)
      : totals_(totals), bias_(bias), scales_(scales) {}

  void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
    const Matrix totals = totals_;
    const Row bias = bias_.row(0, column, count);
    for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
      const Row row{totals.at(i, column), Dtype::kF32, sizeof(float), count};
      const Vec scale = splat(scales_[i]);
      for (int64_t j = 0; j < count; j += kLanes) {
        row.set(j, fma(bias.size > 0 ? load(sums + j) + bias.get(j) : load(sums + j), scale, row.get(j)));
      }
    }
  }

  void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
    list.add(totals_.from(0, column), rows, count);
  }

 private:
  Matrix totals_, bias_;
  const float* scales_;
};

// totals[token] += the sum over the token's rows of (the product + bias[group]) * the row's routing weight.
struct CombineMm {
  GroupedGemm gemm;
  Tensor bias, topk_weights;  // either may be absent
  Tensor totals;              // [T, N] in fp32, contiguous
  int64_t from_zero;          // the totals are uninitialized
  Tensor out;                 // if present, it gets the totals in its own dtype

  void run() const {
    const Routes routes(gemm.grouping, topk_weights);
    const int64_t tokens = totals.size[0], width = gemm.width();
    prefer_huge_pages(totals);
    prefer_huge_pages(out);
    if (from_zero != 0) zero_rows(totals.data, tokens, 4 * width);
    const Division division = divide(routes);
    const std::vector<int64_t> bounds = token_bounds(routes, division.ranges);
    run_tasks(division.slabs * division.ranges, division.threads, [&](int64_t task) {
      const int64_t slab = task % division.slabs, range = task / division.slabs;
      const int64_t column = cut(width, division.unit, division.slabs, slab);
      const int64_t columns = cut(width, division.unit, division.slabs, slab + 1) - column;
      for (const Group& group : routes.groups) {
        const int64_t first = routes.rows_before(group, bounds[range]);
        const int64_t count = routes.rows_before(group, bounds[range + 1]) - first;
        for (int64_t piece = 0, pieces = cdiv(count, kBlockRows); piece < pieces; ++piece) {
          const int64_t row = cut(count, kTileRows, pieces, piece);
          const Block block{group, first + row, cut(count, kTileRows, pieces, piece + 1) - row, column, columns};
          gemm.multiply_block(routes, block,
                              Accumulate(totals.matrix().gathered(&routes.tokens[block.start()]),
                                         bias.matrix().from(group.expert), &routes.scales[block.start()]));
        }
      }
    });
    if (!out) return;
    over_rows(tokens, 4 * width, [&](int64_t first, int64_t end) {
      copy(totals.matrix().from(first), out.matrix().from(first), end - first, width);
    });
  }

  // The result is cut into slabs of columns, at multiples of `unit`, and into ranges of tokens.
  struct Division {
    int64_t threads, unit, slabs, ranges;
  };

  // Each slab packs the rows again, and each range the weights. This takes the cut that would end soonest.
  Division divide(const Routes& routes) const {
    double cost = 0, busy = 0;
    for (const Group& group : routes.groups) {
      cost += product_cost(group.count, gemm.width(), gemm.depth());
      busy += group.count > 0 ? 1 : 0;
    }
    if (cost == 0) return {1, 1, 0, 0};
    const double height = static_cast<double>(routes.used_rows) / busy;
    const int64_t unit = height <= kDotRows ? kLineWords : most(kPanel, kLineWords), units = cdiv(gemm.width(), unit);
    Division best{threads_for(cost), unit, 0, 0};
    double soonest = 0;
    const int64_t fewest = cdiv(units, kBlockColumns / unit);
    for (int64_t slabs = fewest; slabs <= least(units, fewest + 2 * best.threads); ++slabs) {
      for (int64_t ranges = 1; ranges <= least(cdiv(2 * best.threads, slabs) + 1, routes.used_rows); ++ranges) {
        const double task = (height / static_cast<double>(ranges) + kRowsPerWeight) *
                            static_cast<double>(cdiv(units, slabs) * unit + kRowsPerWeight);
        const double time = task * static_cast<double>(cdiv(slabs * ranges, best.threads));
        if (best.slabs == 0 || time < soonest) {
          soonest = time;
          best.slabs = slabs;
          best.ranges = ranges;
        }
      }
    }
    return best;
  }

  // Ranges of tokens that hold about as many rows each, judged by a sample of the rows.
  std::vector<int64_t> token_bounds(const Routes& routes, int64_t ranges) const {
    std::vector<int64_t> bounds(ranges + 1, totals.size[0]);
    bounds[0] = 0;
    if (ranges <= 1) return bounds;
    std::vector<int32_t> sample;
    const int64_t step = most(routes.used_rows / (128 * ranges), 1);
    for (const Group& group : routes.groups) {
      for (int64_t i = least(step, group.count) / 2; i < group.count; i += step) {
        sample.push_back(routes.tokens[group.start + i]);
      }
    }
    std::sort(sample.begin(), sample.end());
    for (int64_t i = 1; i < ranges; ++i) bounds[i] = sample[sample.size() * i / ranges];
    return bounds;
  }
};

}  // namespace ep_ops
