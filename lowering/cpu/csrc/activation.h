// The activation. `activate` is all that the kernels know of it.
#pragma once

#include "functions.h"

namespace ep_ops {

// In the order of moe.py.
enum class Function : int64_t { kSilu, kGelu, kGeluTanh, kRelu2 };
enum class GateLayout : int64_t { kNone, kStacked, kInterleaved };

struct Activation {
  Function function;
  GateLayout layout;
  double alpha, limit, up_bias;  // without a clamp, the limit is infinite
};

struct Activated {
  Vec value, by_gate, by_up;
};

// The value and its two derivatives. The compiler drops what a caller does not use. Without a gate, `up` is ignored.
EP_INLINE Activated activate(const Activation& activation, Vec gate, Vec up) {
  const Vec limit = splat(static_cast<float>(activation.limit));
  const Vec x = gate > limit ? limit : gate;
  Vec share, slope;  // the function is x * share
  if (activation.function == Function::kSilu) {
    const Vec scaled = x * static_cast<float>(activation.alpha);
    share = sigmoid(scaled);
    slope = share * (1.F + scaled * (1.F - share));
  } else if (activation.function == Function::kGelu) {
    share = normal_cdf(x);
    slope = share + x * 0.39894228F * exp(-0.5F * x * x);
  } else if (activation.function == Function::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    share = sigmoid(1.59576912F * x * (1.F + 0.044715F * x * x));
    slope = share + x * share * (1.F - share) * 1.59576912F * (1.F + 0.134145F * x * x);
  } else {
    share = x < 0.F ? Vec{} : x;
    return {share * share, 2.F * share, Vec{}};
  }
  if (activation.layout == GateLayout::kNone) return {x * share, slope, Vec{}};
  const Vec factor = (up > limit ? limit : up < -limit ? -limit : up) + static_cast<float>(activation.up_bias);
  return {x * share * factor, gate > limit ? Vec{} : slope * factor, abs(up) > limit ? Vec{} : x * share};
}

}  // namespace ep_ops
