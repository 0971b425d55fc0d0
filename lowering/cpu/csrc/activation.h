// How the kernels call an activation. Its code is a small library of its own, so a new one compiles no GEMM again.
#pragma once

#include "product.h"
#include "program.h"

namespace ep_ops {

// In the order of meta/program.py.
enum class GateLayout : int64_t { kNone, kStacked, kInterleaved };

struct Activation {
  const Program* program;
  GateLayout layout;
  int64_t width;    // F
  Tensor captured;  // [n, F], or absent

  // How many adjacent columns of the pre-activation make one feature.
  int64_t spread() const { return layout == GateLayout::kInterleaved ? 2 : 1; }
};

// Features [first, first + count) of one row of a pre-activation, or of its bias or gradient, in any layout.
class GatedRow {
 public:
  EP_INLINE GatedRow(const Activation& activation, const Matrix& matrix, int64_t row, int64_t first, int64_t count)
      : interleaved_(activation.layout == GateLayout::kInterleaved),
        gate_(interleaved_ ? matrix.row(row, 2 * first, 2 * count) : matrix.row(row, first, count)),
        up_(activation.layout == GateLayout::kStacked ? matrix.row(row, activation.width + first, count) : Row{}) {}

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

  static void announce(Prefetches& list, const Activation& activation, const Matrix& matrix, int64_t rows,
                       int64_t first, int64_t count) {
    list.add(matrix.from(0, activation.spread() * first), rows, activation.spread() * count);
    if (activation.layout == GateLayout::kStacked) list.add(matrix.from(0, activation.width + first), rows, count);
  }

 private:
  bool interleaved_;
  Row gate_, up_;
};

// Up to kStrip features of one row, as fp32, on their way into and out of the activation.
class Features {
 public:
  Features(const Activation& activation, int64_t first, int64_t count)
      : program_(*activation.program), count_(count), rows_(activation.captured ? activation.captured.size[0] : 0) {
    static_assert(kStrip == kMaxFeatures);
    require(rows_ <= kMaxCaptured, Status::kBadCall);
    // The program's vectors may be wider than the ones here, and stray subnormal numbers would slow it down.
    for (int64_t j = count - count % kLanes; j < round_up(count, kMaxLanes); j += kLanes) {
      set(j, Vec{}, Vec{}, Vec{});
    }
    for (int64_t k = 0; k < rows_; ++k) {
      const Row row = activation.captured.matrix().row(k, first, count);
      for (int64_t j = 0; j < round_up(count, kMaxLanes); j += kLanes) store(strip_.captured[k] + j, row.get(j));
    }
  }

  EP_INLINE void set(int64_t at, Vec gate, Vec up) {
    store(strip_.gate + at, gate);
    store(strip_.up + at, up);
  }

  EP_INLINE void set(int64_t at, Vec gate, Vec up, Vec grad) {
    set(at, gate, up);
    store(strip_.grad + at, grad);
  }

  void forward() { program_.forward(strip_, count_); }
  void backward() { program_.backward(strip_, count_); }

  EP_INLINE Vec value(int64_t at) const { return load(strip_.value + at); }
  EP_INLINE Vec d_gate(int64_t at) const { return load(strip_.d_gate + at); }
  EP_INLINE Vec d_up(int64_t at) const { return load(strip_.d_up + at); }

  // Into a row of `terms [R, n * F]`, if that is present.
  void store_d_captured(const Matrix& terms, int64_t row, int64_t width, int64_t first) const {
    for (int64_t k = 0; terms && k < rows_; ++k) {
      const Row target = terms.row(row, k * width + first, count_);
      for (int64_t j = 0; j < count_; j += kLanes) target.set(j, load(strip_.d_captured[k] + j));
    }
  }

 private:
  Strip strip_;
  Program program_;
  int64_t count_, rows_;
};

}  // namespace ep_ops
