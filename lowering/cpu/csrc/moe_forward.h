// The fused layer's forward pass. No [R, D] tensor exists at any time.
#pragma once

#include "layer.h"
#include "token_sums.h"

namespace ep_ops {

struct MoeForward {
  Layer layer;
  Tensor y, pre;  // pre may be absent

  void run() const {
    const Routes routes = layer.routes(layer.hidden());
    const Buffer<float> room(routes.most_rows * layer.hidden());
    const Matrix hidden = dense_matrix(room.data(), Dtype::kF32, layer.hidden());
    const TokenSums sums(y, routes, layer.policy);
    for (const Wave& wave : routes.waves) {
      project_in(layer, routes, wave, pre.matrix().from(wave.start), hidden);
      sums.add(wave, hidden, layer.w_out, layer.b_out.matrix(), routes.scales.data());
    }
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
    over_rows(pre.size[0] - written, row_bytes, [&](int64_t first, int64_t end) {
      std::fill_n(pre.data + (written + first) * row_bytes, (end - first) * row_bytes, 0);
    });
  }
};

}  // namespace ep_ops
