// What passes between the kernels and an activation's generated code. It is the same for every instruction set.
#pragma once

#include <cstdint>

namespace ep_ops {

constexpr int kMaxFeatures = 128, kMaxLanes = 16;
constexpr int kMaxCaptured = 8;  // as in meta/program.py

using StripRow = float[kMaxFeatures];

struct alignas(64) Strip {
  StripRow gate, up, grad, captured[kMaxCaptured];
  StripRow value, d_gate, d_up, d_captured[kMaxCaptured];
};

// Each computes the first `count` features, and the rest of its last vector.
struct Program {
  void (*forward)(Strip&, int64_t count);
  void (*backward)(Strip&, int64_t count);
};

}  // namespace ep_ops
