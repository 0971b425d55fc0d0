// The GEMM whose rows are added into their tokens: the layer's result, and the tokens' gradient.
//
// A task owns some columns of some tokens, and goes through the experts in order. So there are no atomics and no copy
// of the result for each thread, and a token's terms are added in the same order in any batch.
#pragma once

#include "lora.h"

namespace ep_ops {

// totals += (sums + bias) * scale, where `scales` may be null.
class Accumulate final : public Epilogue {
 public:
  Accumulate(const Matrix& totals, const Matrix& bias, const float* scales)
      : totals_(totals), bias_(bias), scales_(scales) {}

  void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
    const Matrix totals = totals_;
    const Row bias = bias_.row(0, column, count);
    for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
      const Row row{totals.at(i, column), Dtype::kF32, sizeof(float), count};
      const Vec scale = splat(scales_ != nullptr ? scales_[i] : 1.F);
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

// The right side of a GEMM: [e, columns, depth], which is a weight or its transpose.
struct Projection {
  const Weight& weight;
  bool transposed;
  const LowRank* low_rank = nullptr;
};

class TokenSums {
 public:
  // The sums are kept in fp32: in `out` itself if that is its dtype.
  TokenSums(const Tensor& out, const Routes& routes, const Policy& policy)
      : out_(out),
        routes_(routes),
        policy_(policy),
        width_(out.size[1]),
        room_(out.dtype == Dtype::kF32 || !out ? 0 : out.size[0] * width_),
        totals_(dense_matrix(out.dtype == Dtype::kF32 ? out.as<float>() : room_.data(), Dtype::kF32, width_)) {
    if (out) zero_rows(totals_.data, out.size[0], totals_.row_stride);
  }

  // Adds (rows @ weight[expert].T + bias[expert]) * scales. `rows` is the wave's own.
  Tasks add(const Wave& wave, const Matrix& rows, const Projection& by, const Matrix& bias, const float* scales) const {
    if (!out_) return {};
    const int64_t depth = by.weight.size(by.transposed ? 1 : 2);
    const Division division = divide(wave, depth);
    const std::vector<int64_t> bounds = token_bounds(wave, division.ranges);
    const auto body = [this, &wave, rows, by, bias, scales, depth, division, bounds](int64_t task) {
      const int64_t slab = task % division.slabs, range = task / division.slabs;
      const int64_t column = cut(width_, division.unit, division.slabs, slab);
      const int64_t columns = cut(width_, division.unit, division.slabs, slab + 1) - column;
      for (const Group& group : wave.groups) {
        const int32_t* tokens = routes_.tokens.data() + group.start;
        const int64_t first = std::lower_bound(tokens, tokens + group.count, bounds[range]) - tokens;
        const int64_t count = std::lower_bound(tokens, tokens + group.count, bounds[range + 1]) - tokens - first;
        const Operand right = by.weight.expert(group.expert, by.transposed);
        const Method method = policy_.for_rows(out_.dtype, right, group.count, depth);
        for (int64_t piece = 0, pieces = cdiv(count, kBlockRows); piece < pieces; ++piece) {
          const int64_t offset = cut(count, kTileRows, pieces, piece), row = group.start + first + offset;
          const int64_t height = cut(count, kTileRows, pieces, piece + 1) - offset;
          const Update update = by.low_rank != nullptr ? by.low_rank->update(group.expert, row) : Update{};
          multiply({{rows.from(row - wave.start)}, right, height, depth, column, columns, method, 0, update},
                   Accumulate(totals_.gathered(&routes_.tokens[row]), bias.from(group.expert),
                              scales != nullptr ? scales + row : nullptr));
        }
      }
    };
    return {division.slabs * division.ranges, division.threads, body};
  }

  void finish() const {
    if (!out_ || out_.dtype == Dtype::kF32) return;
    over_rows(out_.size[0], totals_.row_stride, [&](int64_t first, int64_t end) {
      copy(totals_.from(first), out_.matrix().from(first), end - first, width_);
    });
  }

 private:
  // The result is cut into slabs of columns, at multiples of `unit`, and into ranges of tokens.
  struct Division {
    int64_t threads, unit, slabs, ranges;
  };

  // Each slab packs the rows again, and each range the weights. This takes the cut that would end soonest.
  Division divide(const Wave& wave, int64_t depth) const {
    double cost = 0, rows = 0, busy = 0;
    for (const Group& group : wave.groups) {
      cost += product_cost(group.count, width_, depth);
      rows += static_cast<double>(group.count);
      busy += group.count > 0 ? 1 : 0;
    }
    if (cost == 0) return {1, 1, 0, 0};
    const double height = rows / busy;
    const int64_t unit = height <= kDotRows ? kLineWords : most(kPanel, kLineWords), units = cdiv(width_, unit);
    Division best{threads_for(cost), unit, 0, 0};
    double soonest = 0;
    const int64_t fewest = cdiv(units, kBlockColumns / unit);
    for (int64_t slabs = fewest; slabs <= least(units, fewest + 2 * best.threads); ++slabs) {
      for (int64_t ranges = 1; ranges <= least(cdiv(2 * best.threads, slabs) + 1, wave.rows); ++ranges) {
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

  // Ranges of tokens that hold about as many of the wave's rows each, by a sample of those.
  std::vector<int64_t> token_bounds(const Wave& wave, int64_t ranges) const {
    std::vector<int64_t> bounds(ranges + 1, out_.size[0]);
    bounds[0] = 0;
    if (ranges <= 1) return bounds;
    std::vector<int32_t> sample;
    const int64_t step = most(wave.rows / (128 * ranges), 1);
    for (const Group& group : wave.groups) {
      for (int64_t i = least(step, group.count) / 2; i < group.count; i += step) {
        sample.push_back(routes_.tokens[group.start + i]);
      }
    }
    std::sort(sample.begin(), sample.end());
    for (int64_t i = 1; i < ranges; ++i) bounds[i] = sample[sample.size() * i / ranges];
    return bounds;
  }

  const Tensor& out_;
  const Routes& routes_;
  const Policy& policy_;
  int64_t width_;
  Buffer<float> room_;
  Matrix totals_;
};

}  // namespace ep_ops
