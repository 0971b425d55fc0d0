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
    prefer_huge_pages(hidden);
    const Routes routes(gemm.grouping);
    const int64_t partner = activation.layout == GateLayout::kStacked ? activation.width : 0;
    gemm.run(
        routes, [&](const Block& block) { return Activate(*this, block); }, partner);
    if (pre) gemm.fill_unrouted(routes, bias, pre);
  }

  class Activate final : public Epilogue {
   public:
    Activate(const ActivateMm& kernel, const Block& block)
        : activation_(kernel.activation),
          rounding_(kernel.rounding),
          bias_(kernel.bias.matrix().from(block.group.expert)),
          pre_(kernel.pre.matrix().from(block.start())),
          hidden_(kernel.hidden.matrix().from(block.start())) {}

    void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
      const GateLayout layout = activation_.layout;
      const Dtype rounding = rounding_;
      const int64_t spread = activation_.spread(), first = column / spread, features = count / spread;
      const GatedRow bias(activation_, bias_, 0, first, features);
      Features strip(activation_, first, features);
      for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
        const GatedRow pre(activation_, pre_, i, first, features);
        const Row hidden = hidden_.row(i, first, features);
        for (int64_t j = 0; j < features; j += kLanes) {
          Vec gate = load(sums + j * spread), up{};
          if (layout == GateLayout::kStacked) up = load(sums + kRun + j);
          if (layout == GateLayout::kInterleaved) unzip(gate, load(sums + 2 * j + kLanes), gate, up);
          if (bias_) {
            Vec gate_bias, up_bias;
            bias.get(j, gate_bias, up_bias);
            gate += gate_bias;
            up += up_bias;
          }
          if (pre_) pre.set(j, gate, up);
          // The backward pass computes the activation again from the rounded values, so this one must use them too.
          strip.set(j, rounded_to(rounding, gate), rounded_to(rounding, up));
        }
        strip.forward();
        for (int64_t j = 0; j < features; j += kLanes) hidden.set(j, strip.value(j));
      }
    }

    void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
      const int64_t first = column / activation_.spread(), features = count / activation_.spread();
      GatedRow::announce(list, activation_, pre_, rows, first, features);
      list.add(hidden_.from(0, first), rows, features);
    }

   private:
    const Activation& activation_;
    Dtype rounding_;
    Matrix bias_, pre_, hidden_;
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
    prefer_huge_pages(d_pre);
    prefer_huge_pages(hidden);
    const Routes routes(gemm.grouping, topk_weights);
    gemm.run(routes, [&](const Block& block) { return Differentiate(*this, routes, block.start()); });
  }

  class Differentiate final : public Epilogue {
   public:
    Differentiate(const DifferentiateMm& kernel, const Routes& routes, int64_t start)
        : kernel_(kernel), routes_(routes), start_(start) {}

    void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
      const DifferentiateMm& k = kernel_;
      const Dtype rounding = k.rounding;
      Features strip(k.activation, column, count);
      for (int64_t row = start_; row < start_ + rows; ++row, sums += kStrip) {
        const GatedRow pre(k.activation, k.pre.matrix(), row, column, count);
        const GatedRow d_pre(k.activation, k.d_pre.matrix(), row, column, count);
        const Row hidden = k.hidden.matrix().row(row, column, count);
        const float scale = routes_.scales[row];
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
        strip.store_d_captured(k.d_captured.matrix(), row, k.activation.width, column);
        store(k.dots.matrix().at(row, column / kStrip), sum(dot));
      }
    }

    void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
      GatedRow::announce(list, kernel_.activation, kernel_.pre.matrix().from(start_), rows, column, count);
    }

   private:
    const DifferentiateMm& kernel_;
    const Routes& routes_;
    int64_t start_;
  };
};

}  // namespace ep_ops
