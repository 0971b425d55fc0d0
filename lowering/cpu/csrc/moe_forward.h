// The fused layer's forward pass. No [R, D] tensor exists at any time.
#pragma once

#include "layer.h"
#include "token_sums.h"

namespace ep_ops {

struct MoeForward {
  Layer layer;
  Tensor y, pre;  // pre may be absent

  void run() const {
    prefer_huge_pages({y, pre});
    // One wave's few long sums run beside the next wave's many short first GEMMs, so two waves have room.
    const int64_t width = layer.hidden();
    const Routes routes = layer.routes(2 * width);
    const int64_t rooms = routes.waves.size() > 1 ? 2 : 1;
    const Buffer<float> room(rooms * routes.most_rows * width);
    const TokenSums sums(y, routes, layer.policy);
    const LowRank first = layer.low_rank(layer.lora_a_in, layer.lora_b_in, routes);
    const LowRank second = layer.low_rank(layer.lora_a_out, layer.lora_b_out, routes);
    Tasks earlier_sums;
    int64_t turn = 0;
    for (const Wave& wave : routes.waves) {
      const Matrix hidden = dense_matrix(room.data(), Dtype::kF32, width).from(turn++ % rooms * routes.most_rows);
      run_tasks(first.project(wave, layer.tokens(routes, wave.start), y.dtype));
      run_together({earlier_sums, project_in(layer, routes, wave, first, pre.matrix().from(wave.start), hidden)});
      run_tasks(second.project(wave, hidden, y.dtype));
      earlier_sums = sums.add(wave, hidden, {layer.w_out, false, &second}, layer.b_out.matrix(), routes.scales.data());
    }
    run_tasks(earlier_sums);
    sums.finish();
    if (pre) zero_padding(routes.groups);
  }

  void zero_padding(const Groups& groups) const {
    const int64_t row_bytes = layer.wide() * pre.element_size;
    int64_t written = 0;
    for (const Group& group : groups) {
      std::fill_n(pre.data + written * row_bytes, (group.start - written) * row_bytes, 0);
      written = group.start + group.count;
    }
    zero_rows(pre.data + written * row_bytes, pre.size[0] - written, row_bytes);
  }
};

}  // namespace ep_ops
