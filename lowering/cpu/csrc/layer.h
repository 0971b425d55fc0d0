// What the fused layer's two passes share: its operands, and the first GEMM with its activation.
#pragma once

#include "activation.h"
#include "lora.h"

namespace ep_ops {

// Some features of one row of a pre-activation, or of its bias or gradient, in any layout of the gate.
class GatedRow {
 public:
  EP_INLINE GatedRow(const Matrix& matrix, int64_t row, GateLayout layout, int64_t width, int64_t first, int64_t count)
      : interleaved_(layout == GateLayout::kInterleaved),
        gate_(interleaved_ ? matrix.row(row, 2 * first, 2 * count) : matrix.row(row, first, count)),
        up_(layout == GateLayout::kStacked ? matrix.row(row, width + first, count) : Row{}) {}

  EP_INLINE void get(int64_t at, Vec& gate, Vec& up) const {
    gate = gate_.get(interleaved_ ? 2 * at : at);
    up = interleaved_ ? gate_.get(2 * at + kLanes) : up_.get(at);
    if (interleaved_) unzip(gate, up, gate, up);
  }

  EP_INLINE void set(int64_t at, Vec gate, Vec up) const {
    if (interleaved_) zip(gate, up, gate, up);
    gate_.set(interleaved_ ? 2 * at : at, gate);
    (interleaved_ ? gate_ : up_).set(interleaved_ ? 2 * at + kLanes : at, up);
  }

  static void announce(Prefetches& list, const Matrix& matrix, int64_t rows, GateLayout layout, int64_t width,
                       int64_t first, int64_t count) {
    const int64_t spread = layout == GateLayout::kInterleaved ? 2 : 1;
    list.add(matrix.from(0, spread * first), rows, spread * count);
    if (layout == GateLayout::kStacked) list.add(matrix.from(0, width + first), rows, count);
  }

 private:
  bool interleaved_;
  Row gate_, up_;
};

struct Layer {
  Policy policy;
  Activation activation;
  Weight w_in, w_out;
  Tensor x, topk_weights, b_in, b_out, counts, offsets, route_of_row;
  Tensor lora_a_in, lora_b_in, lora_a_out, lora_b_out;
  double lora_scale;

  int64_t dim() const { return w_in.size(2); }
  int64_t wide() const { return w_in.size(1); }  // 2F, or F without a gate
  int64_t hidden() const { return w_out.size(2); }

  Routes routes(int64_t row_words) const { return {topk_weights, counts, offsets, route_of_row, row_words}; }

  LowRank low_rank(const Tensor& first, const Tensor& second, const Routes& routes) const {
    return {first, second, lora_scale, policy, routes};
  }

  Matrix tokens(const Routes& routes, int64_t row) const { return x.matrix().gathered(routes.tokens.data() + row); }
};

// pre = sums + bias, in the tokens' dtype, and hidden = its activation. Either may be absent.
class Activate final : public Epilogue {
 public:
  Activate(const Layer& layer, const Matrix& bias, const Matrix& pre, const Matrix& hidden)
      : layer_(layer), bias_(bias), pre_(pre), hidden_(hidden) {}

  void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
    const GateLayout layout = layer_.activation.layout;
    const Dtype dtype = layer_.x.dtype;
    const int64_t width = layer_.hidden(), first = column / spread(), features = count / spread();
    const GatedRow bias(bias_, 0, layout, width, first, features);
    Features strip(layer_.activation, first, features);
    for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
      const GatedRow pre(pre_, i, layout, width, first, features);
      const Row hidden = hidden_.row(i, first, features);
      for (int64_t j = 0; j < features; j += kLanes) {
        Vec gate = load(sums + j * spread()), up{};
        if (layout == GateLayout::kStacked) up = load(sums + kRun + j);
        if (layout == GateLayout::kInterleaved) unzip(gate, load(sums + 2 * j + kLanes), gate, up);
        if (bias_) {
          Vec gate_bias, up_bias;
          bias.get(j, gate_bias, up_bias);
          gate += gate_bias;
          up += up_bias;
        }
        if (pre_) pre.set(j, gate, up);
        // Backward computes the activation again, from the rounded values.
        strip.set(j, rounded_to(dtype, gate), rounded_to(dtype, up));
      }
      if (!hidden_) continue;
      strip.forward();
      for (int64_t j = 0; j < features; j += kLanes) hidden.set(j, strip.value(j));
    }
  }

  void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
    const int64_t first = column / spread(), features = count / spread();
    GatedRow::announce(list, pre_, rows, layer_.activation.layout, layer_.hidden(), first, features);
    list.add(hidden_.from(0, first), rows, features);
  }

 private:
  int64_t spread() const { return layer_.activation.layout == GateLayout::kInterleaved ? 2 : 1; }

  const Layer& layer_;
  Matrix bias_, pre_, hidden_;
};

// The first GEMM of a wave, gathering the tokens as it packs them. `pre` and `hidden` start at the wave's first row.
inline Tasks project_in(const Layer& layer, const Routes& routes, const Wave& wave, const LowRank& low_rank,
                        const Matrix& pre, const Matrix& hidden) {
  const bool stacked = layer.activation.layout == GateLayout::kStacked;
  const int64_t columns = stacked ? layer.hidden() : layer.wide(), partner = stacked ? layer.hidden() : 0;
  const auto extent = [&](const Group& group) { return Extent{group.count, columns, layer.dim(), stacked}; };
  return block_tasks(wave.groups, extent,
                     [&layer, &routes, &wave, &low_rank, pre, hidden, partner](const Block& block) {
                       const Group& group = block.group;
                       const int64_t row = group.start + block.row;
                       const Operand left{layer.tokens(routes, row)};
                       const Operand right = layer.w_in.expert(group.expert, false);
                       const Method method = layer.policy.for_rows(layer.x.dtype, right, group.count, layer.dim());
                       const Matrix bias = layer.b_in.matrix().from(group.expert);
                       multiply({left, right, block.rows, layer.dim(), block.column, block.columns, method, partner,
                                 low_rank.update(group.expert, row)},
                                Activate(layer, bias, pre.from(row - wave.start), hidden.from(row - wave.start)));
                     });
}

}  // namespace ep_ops
