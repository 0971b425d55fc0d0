// The two GEMMs that apply the activation to their sums while those are in the cache: forward, and its derivative.
#pragma once

#include "activation.h"
#include "grouped_mm.h"

namespace ep_ops {

// pre = the product + bias[group], rounded to `rounding`, and hidden = the activation of that.
struct ActivateMm {
  GroupedGemm gemm;
  Activation activation;
  Dtype rounding;
  Tensor bias, pre;  // either may be absent
  Tensor hidden;

  void run() const {
    prefer_huge_pages(pre);
    prefer_huge_pages(hidden.data, hidden.bytes());
    const Routes routes(gemm.grouping);
    const int64_t partner = activation.layout == GateLayout::kStacked ? activation.width : 0;
    gemm.run(routes, partner, [&](const Block& block) { return Activate(*this, block); });
    if (pre) gemm.fill_unrouted(routes, bias, pre);
  }

  struct Activate final : Epilogue {
    const ActivateMm& kernel;
    const Block& block;

    Activate(const ActivateMm& kernel, const Block& block) : kernel(kernel), block(block) {}

    void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
      const Activation& activation = kernel.activation;
      const Matrix all_pre = kernel.pre.matrix(), all_hidden = kernel.hidden.matrix(), all_bias = kernel.bias.matrix();
      const GateLayout layout = activation.layout;
      const Dtype rounding = kernel.rounding;
      const int64_t spread = activation.spread(), first = column / spread, features = count / spread;
      const GatedRow bias(activation, all_bias, block.group.expert, first, features);
      Features strip(activation, first, features);
      for (int64_t row = block.start(); row < block.start() + rows; ++row, sums += kStrip) {
        const GatedRow pre(activation, all_pre, row, first, features);
        const Row hidden = all_hidden.row(row, first, features);
        for (int64_t j = 0; j < features; j += kLanes) {
          Vec gate = load(sums + j * spread), up{};
          if (layout == GateLayout::kStacked) up = load(sums + kRun + j);
          if (layout == GateLayout::kInterleaved) unzip(gate, load(sums + 2 * j + kLanes), gate, up);
          if (all_bias) {
            Vec gate_bias, up_bias;
            bias.get(j, gate_bias, up_bias);
            gate += gate_bias;
            up += up_bias;
          }
          if (all_pre) pre.set(j, gate, up);
          // The backward pass computes the activation again from the rounded values, so this one must use them too.
          strip.set(j, rounded_to(rounding, gate), rounded_to(rounding, up));
        }
        strip.forward();
        for (int64_t j = 0; j < features; j += kLanes) hidden.set(j, strip.value(j));
      }
    }

    void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
      const int64_t first = column / kernel.activation.spread(), features = count / kernel.activation.spread();
      GatedRow::announce(list, kernel.activation, kernel.pre.matrix().from(block.start()), rows, first, features);
      list.add(kernel.hidden.matrix().from(block.start(), first), rows, features);
    }
  };
};

// The product, rounded to `rounding`, is d_hidden: the activation's gradient, before the routing weight scales it.
struct DifferentiateMm {
  GroupedGemm gemm;
  Activation activation;
  Dtype rounding;
  Tensor pre, topk_weights;
  Tensor d_pre;       // [R, 2F]
  Tensor dots;        // [R, strips]: each strip's part of <d_hidden, the activation>
  Tensor hidden;      // [R, F], or absent: the activation times the routing weight
  Tensor d_captured;  // [R, n * F], or absent: each row's terms of the gradient of the captured values

  void run() const {
    require(dots.size[1] == cdiv(activation.width, kStrip), Status::kBadCall);
    prefer_huge_pages(d_pre.data, d_pre.bytes());
    prefer_huge_pages(hidden.data, hidden.bytes());
    const Routes routes(gemm.grouping, topk_weights);
    gemm.run(routes, 0, [&](const Block& block) { return Differentiate(*this, routes, block.start()); });
  }

  struct Differentiate final : Epilogue {
    const DifferentiateMm& kernel;
    const Routes& routes;
    int64_t start;  // the block's first row

    Differentiate(const DifferentiateMm& kernel, const Routes& routes, int64_t start)
        : kernel(kernel), routes(routes), start(start) {}

    void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
      const Dtype rounding = kernel.rounding;
      Features strip(kernel.activation, column, count);
      for (int64_t row = start; row < start + rows; ++row, sums += kStrip) {
        const GatedRow pre(kernel.activation, kernel.pre.matrix(), row, column, count);
        const GatedRow d_pre(kernel.activation, kernel.d_pre.matrix(), row, column, count);
        const Row hidden = kernel.hidden.matrix().row(row, column, count);
        const float scale = routes.scales[row];
        for (int64_t j = 0; j < count; j += kLanes) {
          Vec gate, up;
          pre.get(j, gate, up);
          strip.set(j, gate, up, rounded_to(rounding, load(sums + j)) * scale);
        }
        strip.backward();
        Vec dot{};
        for (int64_t j = 0; j < count; j += kLanes) {
          d_pre.set(j, strip.d_gate(j), strip.d_up(j));
          hidden.set(j, strip.value(j) * scale);
          dot += first_lanes(rounded_to(rounding, load(sums + j)) * strip.value(j), count - j);
        }
        strip.store_d_captured(kernel.d_captured.matrix(), row, kernel.activation.width, column);
        store(kernel.dots.matrix().at(row, column / kStrip), sum(dot));
      }
    }

    void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
      for (const Tensor* gated : {&kernel.pre, &kernel.d_pre}) {
        GatedRow::announce(list, kernel.activation, gated->matrix().from(start), rows, column, count);
      }
      list.add(kernel.hidden.matrix().from(start, column), rows, count);
    }
  };
};

}  // namespace ep_ops
