// The activation and its gradient as a pass of their own, for layers whose GEMMs take quantized operands.
#pragma once

#include "layer.h"

namespace ep_ops {

// d_hidden and d_pre are both given, or both absent.
struct ActivateRows {
  Activation activation;
  Tensor pre, d_hidden, hidden, d_pre;

  void run() const {
    activation.check();
    const int64_t width = hidden.size[1];
    over_rows(hidden.size[0], width * hidden.element_size, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const GatedRow source(pre.matrix(), row, activation.layout, width, 0, width);
        const GatedRow target(d_pre.matrix(), row, activation.layout, width, 0, width);
        const Row grad = d_hidden.matrix().row(row, 0, width), result = hidden.matrix().row(row, 0, width);
        for (int64_t j = 0; j < width; j += kLanes) {
          Vec gate, up;
          source.get(j, gate, up);
          const Activated activated = activate(activation, gate, up);
          result.set(j, activated.value);
          target.set(j, grad.get(j) * activated.by_gate, grad.get(j) * activated.by_up);
        }
      }
    });
  }
};

}  // namespace ep_ops
