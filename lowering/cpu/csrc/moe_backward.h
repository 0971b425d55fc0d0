// The fused layer's backward pass. It needs neither the experts' results nor their gradient as [R, D]: a routing
// weight's gradient is <dy @ w_out, activation>, and the weight itself scales the narrow side of each GEMM.
#pragma once

#include "group_sum.h"
#include "grouped_wgrad.h"
#include "layer.h"
#include "token_sums.h"

namespace ep_ops {

// What backward keeps for a wave's rows, from some row on.
struct WaveRows {
  Matrix pre, d_pre, scaled_hidden;
  Matrix dots;        // each strip's part of a routing weight's gradient
  Matrix d_captured;  // each row's terms of that gradient

  WaveRows from(int64_t row) const {
    return {pre.from(row), d_pre.from(row), scaled_hidden.from(row), dots.from(row), d_captured.from(row)};
  }
};

// The sums are dy @ w_out.
class Differentiate final : public Epilogue {
 public:
  Differentiate(const Layer& layer, const WaveRows& kept, const float* scales)
      : layer_(layer), kept_(kept), scales_(scales) {}

  void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
    const GateLayout layout = layer_.activation.layout;
    Features strip(layer_.activation, column, count);
    for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
      const GatedRow pre(kept_.pre, i, layout, layer_.hidden(), column, count);
      const GatedRow d_pre(kept_.d_pre, i, layout, layer_.hidden(), column, count);
      const Row scaled_hidden = kept_.scaled_hidden.row(i, column, count);
      const float scale = scales_[i];
      for (int64_t j = 0; j < count; j += kLanes) {
        Vec gate, up;
        pre.get(j, gate, up);
        strip.set(j, gate, up, load(sums + j) * scale);
      }
      strip.backward();
      Vec dot{};
      for (int64_t j = 0; j < count; j += kLanes) {
        d_pre.set(j, strip.d_gate(j), strip.d_up(j));
        scaled_hidden.set(j, strip.value(j) * scale);
        dot += first_lanes(load(sums + j) * strip.value(j), count - j);
      }
      strip.store_d_captured(kept_.d_captured, i, layer_.hidden(), column);
      store(kept_.dots.at(i, column / kStrip), sum(dot));
    }
  }

  void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
    GatedRow::announce(list, kept_.pre, rows, layer_.activation.layout, layer_.hidden(), column, count);
  }

 private:
  const Layer& layer_;
  WaveRows kept_;
  const float* scales_;
};

// A gradient that is absent is not computed. Without `pre`, the first GEMM is computed again.
struct MoeBackward {
  Layer layer;
  Tensor dy, pre, dx, d_weights, dw_in, dw_out, db_in, db_out;
  Tensor d_captured;                                            // [e, n * F], each expert's part
  Tensor d_lora_a_in, d_lora_b_in, d_lora_a_out, d_lora_b_out;  // of LoRA's factors
  Tensor all_d_pre, all_hidden;  // fp32 [R, 2F] and [R, F], for weight gradients that are computed later

  void run() const {
    prefer_huge_pages({dx, dw_in, dw_out, all_d_pre, all_hidden});
    const bool keeps_hidden = dw_out || all_hidden || d_lora_a_out || d_lora_b_out;
    const int64_t wide = layer.wide(), hidden = keeps_hidden ? layer.hidden() : 0,
                  strips = cdiv(layer.hidden(), kStrip);
    const int64_t again = pre ? 0 : wide, terms = d_captured ? d_captured.size[1] : 0;
    const Routes routes = layer.routes(wide + hidden + again + terms);
    const Buffer<float> d_pre(all_d_pre ? 0 : routes.most_rows * wide);
    const Buffer<float> scaled_hidden(all_hidden ? 0 : routes.most_rows * hidden);
    const Buffer<float> dots(routes.most_rows * strips), recomputed(routes.most_rows * again);
    const Buffer<float> captured_terms(routes.most_rows * terms);
    WaveRows kept{dense_matrix(recomputed.data(), layer.x.dtype, wide), dense_matrix(d_pre.data(), Dtype::kF32, wide),
                  keeps_hidden ? dense_matrix(scaled_hidden.data(), Dtype::kF32, hidden) : Matrix{},
                  dense_matrix(dots.data(), Dtype::kF32, strips),
                  d_captured ? dense_matrix(captured_terms.data(), Dtype::kF32, terms) : Matrix{}};
    const TokenSums token_sums(dx, routes, layer.policy);
    // LoRA's narrow rows are computed again, so that forward need not save them.
    const LowRank first = layer.low_rank(layer.lora_a_in, layer.lora_b_in, routes);
    const LowRank second = layer.low_rank(layer.lora_a_out, layer.lora_b_out, routes);
    const LowRank first_back = layer.low_rank(layer.lora_b_in.transposed(), layer.lora_a_in.transposed(), routes);
    const LowRank second_back = layer.low_rank(layer.lora_b_out.transposed(), layer.lora_a_out.transposed(), routes);
    if (d_weights) std::fill_n(d_weights.data, d_weights.bytes(), 0);

    for (const Wave& wave : routes.waves) {
      const Matrix x_rows = layer.tokens(routes, wave.start), dy_rows = dy.matrix().gathered(x_rows.gather);
      run_together({d_lora_b_in || !pre ? first.project(wave, x_rows, dy.dtype) : Tasks{},
                    second_back.project(wave, dy_rows, dy.dtype)});
      if (pre) {
        kept.pre = pre.matrix().from(wave.start);
      } else {
        run_tasks(project_in(layer, routes, wave, first, kept.pre, {}));
      }
      if (all_d_pre) kept.d_pre = all_d_pre.matrix().from(wave.start);
      if (all_hidden) kept.scaled_hidden = all_hidden.matrix().from(wave.start);
      differentiate(routes, wave, second_back, dy_rows, kept);
      run_together({dx || d_lora_a_in ? first_back.project(wave, kept.d_pre, dy.dtype) : Tasks{},
                    d_lora_b_out ? second.project(wave, kept.scaled_hidden, dy.dtype) : Tasks{}});
      if (d_weights) routing_gradient(wave, dy_rows, kept.dots, strips);
      run_together({token_sums.add(wave, kept.d_pre, {layer.w_in, true, &first_back}, {}, nullptr),
                    weight_gradient(wave.groups, wave.start, kept.d_pre, x_rows, dw_in, layer.policy),
                    weight_gradient(wave.groups, wave.start, dy_rows, kept.scaled_hidden, dw_out, layer.policy),
                    first_back.gradient(wave, x_rows, d_lora_a_in),
                    first.gradient(wave, kept.d_pre, d_lora_b_in.transposed()),
                    second_back.gradient(wave, kept.scaled_hidden, d_lora_a_out),
                    second.gradient(wave, dy_rows, d_lora_b_out.transposed()),
                    sum_groups(wave.groups, wave.start, kept.d_pre, nullptr, db_in),
                    sum_groups(wave.groups, wave.start, kept.d_captured, nullptr, d_captured),
                    sum_groups(wave.groups, wave.start, dy_rows, routes.scales.data() + wave.start, db_out)});
    }
    token_sums.finish();
  }

  void differentiate(const Routes& routes, const Wave& wave, const LowRank& low_rank, const Matrix& dy_rows,
                     const WaveRows& kept) const {
    const auto extent = [&](const Group& group) { return Extent{group.count, layer.hidden(), layer.dim()}; };
    run_tasks(block_tasks(wave.groups, extent, [&](const Block& block) {
      const Group& group = block.group;
      const int64_t row = group.start + block.row, in_wave = row - wave.start;
      const Operand right = layer.w_out.expert(group.expert, true);
      const Method method = layer.policy.for_rows(layer.x.dtype, right, group.count, layer.dim());
      multiply({{dy_rows.from(in_wave)},
                right,
                block.rows,
                layer.dim(),
                block.column,
                block.columns,
                method,
                0,
                low_rank.update(group.expert, row)},
               Differentiate(layer, kept.from(in_wave), &routes.scales[row]));
    }));
  }

  // <dy @ w_out, activation> + <dy, b_out>, the first term from its parts in `dots`.
  void routing_gradient(const Wave& wave, const Matrix& dy_rows, const Matrix& dots, int64_t strips) const {
    const int64_t columns = layer.b_out ? layer.dim() : 0;
    const Matrix by_route = dense_matrix(d_weights.data, d_weights.dtype, 1), routes = layer.route_of_row.matrix();
    over_rows(wave.rows, 4 * columns, [&](int64_t first, int64_t end) {
      for (const Group& group : wave.groups) {
        const Row bias = layer.b_out.matrix().row(group.expert, 0, columns);
        const int64_t start = group.start - wave.start;
        for (int64_t i = most(start, first); i < least(start + group.count, end); ++i) {
          const Row grad = dy_rows.row(i, 0, columns);
          Vec with_bias{};
          for (int64_t j = 0; j < columns; j += kLanes) with_bias = fma(grad.get(j), bias.get(j), with_bias);
          float total = sum(with_bias);
          for (int64_t strip = 0; strip < strips; ++strip) total += dots.scalar(i, strip);
          by_route.set_scalar(routes.integer(wave.start + i), 0, total);
        }
      }
    });
  }
};

}  // namespace ep_ops
