// The activation and its gradient as a pass of their own, for layers whose GEMMs take quantized operands.
#pragma once

#include "layer.h"

namespace ep_ops {

// d_hidden and d_pre are both given, or both absent. d_captured [R, n * F] takes each row's terms, and may be absent.
struct ActivateRows {
  Activation activation;
  Tensor pre, d_hidden, hidden, d_pre, d_captured;

  void run() const {
    const int64_t width = hidden.size[1];
    over_rows(hidden.size[0], width * hidden.element_size, [&](int64_t first, int64_t end) {
      for (int64_t column = 0; column < width; column += kStrip) {
        const int64_t count = least(kStrip, width - column);
        Features strip(activation, column, count);
        for (int64_t row = first; row < end; ++row) run_strip(strip, row, column, count);
      }
    });
  }

  void run_strip(Features& strip, int64_t row, int64_t column, int64_t count) const {
    const int64_t width = hidden.size[1];
    const GatedRow source(pre.matrix(), row, activation.layout, width, column, count);
    const GatedRow target(d_pre.matrix(), row, activation.layout, width, column, count);
    const Row grad = d_hidden.matrix().row(row, column, count), result = hidden.matrix().row(row, column, count);
    for (int64_t j = 0; j < count; j += kLanes) {
      Vec gate, up;
      source.get(j, gate, up);
      strip.set(j, gate, up, grad.get(j));
    }
    d_pre ? strip.backward() : strip.forward();
    for (int64_t j = 0; j < count; j += kLanes) {
      result.set(j, strip.value(j));
      if (d_pre) target.set(j, strip.d_gate(j), strip.d_up(j));
    }
    strip.store_d_captured(d_captured.matrix(), row, width, column);
  }
};

}  // namespace ep_ops
