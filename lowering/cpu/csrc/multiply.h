// Chooses how a block is multiplied, and multiplies it.
#pragma once

#include "few_packed_rows.h"
#include "gemm.h"
#include "torch_gemm.h"

namespace ep_ops {

// The first argument of every kernel that multiplies. plain_steps.py decides it.
struct Policy {
  int64_t batch_invariant;  // use one method for any number of rows
  Dtype dtype;              // both operands may be rounded to this, and an fp32 weight must be
  int64_t torch_gemm;       // use torch's bf16 GEMM in place of the tiles

  // For a group's `rows` rows times `weight`. It must not depend on how the group is cut into tasks.
  Method for_rows(const Operand& weight, int64_t rows, int64_t depth) const {
    const bool few = (weight.packed ? suits_few_packed_rows : suits_few_rows)(weight, rows, depth);
    return batch_invariant == 0 && few ? Method::kFewRows : for_many();
  }

  Method for_many() const {
    if (torch_gemm != 0) return Method::kTorch;
    return kHasPairs && dtype == Dtype::kBf16 ? Method::kPairs : Method::kTiles;
  }
};

// At most kBlockRows rows and kBlockColumns columns, partners included.
inline void multiply(const Product& product, const Epilogue& epilogue) {
  Workspace& space = Workspace::of_thread();
  if (product.depth == 0) {
    for (int64_t strip = 0; strip < product.strips(); ++strip) {
      std::fill_n(space.sums, product.rows * kStrip, 0.F);
      finish_strip(product, epilogue, space.sums, strip);
    }
  } else if (product.method == Method::kTiles) {
    Gemm<false>(product, epilogue).run();
  } else if (product.method == Method::kPairs) {
    Gemm<kHasPairs>(product, epilogue).run();
  } else {
    const auto few_rows = product.b.packed ? multiply_few_packed_rows : multiply_few_rows;
    (product.method == Method::kFewRows ? few_rows : multiply_by_torch)(product, space);
    for (int64_t strip = 0; strip < product.strips(); ++strip) {
      finish_strip(product, epilogue, space.run_sums(2 * strip), strip);
    }
  }
}

// out = sums * scale + bias, where `bias` is one row, or absent. With `add`, out itself takes the place of the bias.
class Store final : public Epilogue {
 public:
  Store(const Matrix& out, const Matrix& bias, float scale, bool add = false)
      : out_(out), bias_(bias), scale_(scale), add_(add) {}

  void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const override {
    with_dtype(out_.dtype, [&](auto dtype) {
      const Matrix out = out_;
      const Row bias = bias_.row(0, column, count);
      const bool add = add_;
      const Vec scale = splat(scale_);
      const int64_t whole = out.dense() && !bias_ ? count - count % kLanes : 0;
      for (int64_t i = 0; i < rows; ++i, sums += kStrip) {
        const Row row{out.at(i, column), dtype, out.column_stride, count};
        for (int64_t j = 0; j < whole; j += kLanes) {
          char* const target = row.data + j * float_size(dtype);
          store_as(dtype, target, add ? load(sums + j) * scale + load_as(dtype, target) : load(sums + j) * scale);
        }
        for (int64_t j = whole; j < count; j += kLanes) row.set(j, load(sums + j) * scale + (add ? row : bias).get(j));
      }
    });
  }

  void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const override {
    list.add(out_.from(0, column), rows, count);
  }

 private:
  Matrix out_, bias_;
  float scale_;
  bool add_;
};

}  // namespace ep_ops
