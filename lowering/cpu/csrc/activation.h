// The activation. `activate` is all that the kernels know of it.
#pragma once

#include "functions.h"
#include "runtime.h"

namespace ep_ops {

// In the order of kernels.py.
enum class Function : int64_t { kSilu, kGelu, kGeluTanh, kRelu2, kCount };
enum class GateLayout : int64_t { kNone, kStacked, kInterleaved };

struct Activation {
  Function function;
  GateLayout layout;
  double alpha, limit, up_bias;  // without a clamp, the limit is infinite

  // Outside the loops, so that `activate` takes no unknown function for its last one.
  void check() const { require(function < Function::kCount, Status::kBadCall); }
};

struct Activated {
  Vec value, by_gate, by_up;
};

// The value and its two derivatives. The compiler drops what a caller does not use. Without a gate, `up` is ignored.
EP_INLINE Activated activate(const Activation& activation, Vec gate, Vec up) {
  const Vec limit = splat(static_cast<float>(activation.limit));
  const Vec x = gate > limit ? limit : gate;
  Vec factor, derivative;  // the function is x * factor
  if (activation.function == Function::kSilu) {
    const Vec scaled = x * static_cast<float>(activation.alpha);
    factor = sigmoid(scaled);
    derivative = factor * (1.F + scaled * (1.F - factor));
  } else if (activation.function == Function::kGelu) {
    factor = normal_cdf(x);
    derivative = factor + x * 0.39894228F * exp(-0.5F * x * x);
  } else if (activation.function == Function::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    factor = sigmoid(1.59576912F * x * (1.F + 0.044715F * x * x));
    derivative = factor + x * factor * (1.F - factor) * 1.59576912F * (1.F + 0.134145F * x * x);
  } else {
    factor = x < 0.F ? Vec{} : x;
    return {factor * factor, 2.F * factor, Vec{}};
  }
  if (activation.layout == GateLayout::kNone) return {x * factor, derivative, Vec{}};
  const Vec other = (up > limit ? limit : up < -limit ? -limit : up) + static_cast<float>(activation.up_bias);
  return {x * factor * other, gate > limit ? Vec{} : derivative * other, abs(up) > limit ? Vec{} : x * factor};
}

}  // namespace ep_ops
