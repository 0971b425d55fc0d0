// The row movers. A negative index is no row, and one past the end is an error.
#pragma once

#include "runtime.h"

namespace ep_ops {

// out[row] = x[route_of_row[row] / top_k], or zeros. The rows are dense, and of any dtype.
struct Gather {
  Tensor x, route_of_row, out;
  int64_t top_k;

  void run() const {
    const int64_t row_bytes = out.size[1] * out.element_size;
    if (row_bytes == 0) return;
    prefer_huge_pages(out);
    const Matrix tokens = x.matrix(), rows = out.matrix(), routes = route_of_row.matrix();
    over_rows(out.size[0], row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t route = routes.integer(row);
        require(route < x.size[0] * top_k, Status::kBadIndex);
        if (route < 0) {
          std::memset(rows.at(row, 0), 0, row_bytes);
        } else {
          std::memcpy(rows.at(row, 0), tokens.at(route / top_k, 0), row_bytes);
        }
      }
    });
  }
};

// out[token] = the sum of rows[row_of_route[token]] * topk_weights[token], in top-k order. The rows are dense.
struct GatherSum {
  Tensor rows, topk_weights, row_of_route, out;
  int64_t fresh;  // out has just been allocated

  struct Term {
    const char* row;
    float weight;
  };

  void run() const {
    if (fresh != 0) prefer_huge_pages(out);
    const int64_t top_k = row_of_route.size[1];
    const Matrix index = row_of_route.matrix();
    require(!topk_weights || (topk_weights.size[0] == out.size[0] && topk_weights.size[1] == top_k), Status::kBadIndex);
    over_rows(out.size[0], top_k * out.size[1] * rows.element_size, [&](int64_t first, int64_t end) {
      std::vector<Term> terms;
      for (int64_t token = first; token < end; ++token) {
        terms.clear();
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t row = index.integer(token, choice);
          require(row < rows.size[0], Status::kBadIndex);
          if (row < 0) continue;
          terms.push_back({rows.matrix().at(row, 0), topk_weights ? topk_weights.matrix().scalar(token, choice) : 1.F});
        }
        with_dtype(rows.dtype, [&](auto dtype) { add<dtype>(terms, out.matrix().row(token, 0, out.size[1])); });
      }
    });
  }

  template <Dtype Source>
  static void add(const std::vector<Term>& terms, const Row result) {
    constexpr int64_t kSize = float_size(Source), kVectors = 4;
    int64_t j = 0;
    for (; j + kVectors * kLanes <= result.size; j += kVectors * kLanes) {
      Vec total[kVectors] = {};
      for (const Term& term : terms) {
        EP_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          total[v] = fma(load_as(Source, term.row + (j + v * kLanes) * kSize), splat(term.weight), total[v]);
        }
      }
      EP_UNROLL for (int64_t v = 0; v < kVectors; ++v) result.set(j + v * kLanes, total[v]);
    }
    for (; j < result.size; j += kLanes) {
      Vec total{};
      for (const Term& term : terms) {
        total = fma(load_each(Source, term.row + j * kSize, kSize, result.size - j), splat(term.weight), total);
      }
      result.set(j, total);
    }
  }
};

// The gradients of GatherSum: d_rows[row] = dy[token] * weight and, given the rows, d_weights = <rows[row], dy[token]>.
struct CombineBackward {
  Tensor dy, rows, topk_weights, route_of_row, d_rows, d_weights;

  void run() const {
    const int64_t width = dy.size[1], top_k = topk_weights.size[1], row_bytes = width * d_rows.element_size;
    prefer_huge_pages(d_rows);
    if (rows) std::fill_n(d_weights.data, d_weights.bytes(), 0);
    over_rows(d_rows.size[0], row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t route = route_of_row.matrix().integer(row);
        require(route < dy.size[0] * top_k, Status::kBadIndex);
        if (route < 0) {
          std::fill_n(d_rows.data + row * row_bytes, row_bytes, 0);
          continue;
        }
        const int64_t token = route / top_k, choice = route % top_k;
        const Row grad = dy.matrix().row(token, 0, width), values = rows.matrix().row(row, 0, width);
        const Row result = d_rows.matrix().row(row, 0, width);
        const float weight = topk_weights.matrix().scalar(token, choice);
        Vec dot{};
        for (int64_t j = 0; j < width; j += kLanes) {
          const Vec piece = grad.get(j);
          result.set(j, piece * weight);
          if (values.size > 0) dot = fma(piece, values.get(j), dot);
        }
        if (rows) d_weights.matrix().set_scalar(token, choice, sum(dot));
      }
    });
  }
};

}  // namespace ep_ops
