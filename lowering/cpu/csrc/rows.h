// The row movers. A negative index is no row, and one past the end is an error.
#pragma once

#include "runtime.h"

namespace ep_ops {

// Dense rows: those of `local` or, for the one-sided transport, rows in the memory of several ranks.
struct RowStore {
  Tensor local;
  Tensor peers;   // the first row of each rank and the number of all rows, and then each rank's address
  int64_t pitch;  // the bytes from one of a rank's rows to the next

  int64_t ranks() const { return peers.size[0] / 2; }
  int64_t size() const { return local ? local.size[0] : peers.as<int64_t>()[ranks()]; }

  EP_INLINE char* at(int64_t row) const {
    require(row < size(), Status::kBadIndex);
    if (local) return local.matrix().at(row, 0);
    const auto* firsts = peers.as<int64_t>();
    const int64_t rank = std::upper_bound(firsts, firsts + ranks(), row) - firsts - 1;
    return bit_cast<char*>(firsts[ranks() + 1 + rank]) + (row - firsts[rank]) * pitch;
  }
};

// out[row] = x[route_of_row[row] / top_k], in any dtype. A row without a route gets zeros, unless it is a peer's.
struct Gather {
  Tensor x, route_of_row;
  int64_t top_k;
  RowStore out;

  void run() const {
    const int64_t row_bytes = x.size[1] * x.element_size;
    if (row_bytes == 0) return;
    require(out.size() <= route_of_row.size[0], Status::kBadIndex);
    prefer_huge_pages(out.local);
    over_rows(out.size(), row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t route = route_of_row.matrix().integer(row);
        require(route < x.size[0] * top_k, Status::kBadIndex);
        if (route >= 0) std::memcpy(out.at(row), x.matrix().at(route / top_k, 0), row_bytes);
        if (route < 0 && out.local) std::memset(out.at(row), 0, row_bytes);
      }
    });
  }
};

// out[token] = the sum of rows[row_of_route[token]] * topk_weights[token], in top-k order. Peers' rows have the dtype
// of `out`. With one unweighted route a token, rows of that dtype are copied, so it may be any.
struct GatherSum {
  RowStore rows;
  Tensor topk_weights, row_of_route, out;
  int64_t fresh;  // out has just been allocated

  struct Term {
    const char* row;
    float weight;
  };

  void run() const {
    if (fresh != 0) prefer_huge_pages(out);
    const int64_t top_k = row_of_route.size[1];
    const Matrix index = row_of_route.matrix();
    const Tensor& like = rows.local ? rows.local : out;
    const bool copies = top_k <= 1 && !topk_weights && like.dtype == out.dtype && out.stride[1] == 1;
    require(copies || like.dtype <= Dtype::kF16, Status::kBadCall);
    require(!topk_weights || (topk_weights.size[0] == out.size[0] && topk_weights.size[1] == top_k), Status::kBadIndex);
    const int64_t row_bytes = out.size[1] * like.element_size;
    over_rows(out.size[0], top_k * row_bytes, [&](int64_t first, int64_t end) {
      std::vector<Term> terms;
      for (int64_t token = first; token < end; ++token) {
        terms.clear();
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t row = index.integer(token, choice);
          if (row < 0) continue;
          terms.push_back({rows.at(row), topk_weights ? topk_weights.matrix().scalar(token, choice) : 1.F});
        }
        if (copies) {
          char* const target = out.matrix().at(token, 0);
          terms.empty() ? std::memset(target, 0, row_bytes) : std::memcpy(target, terms[0].row, row_bytes);
        } else {
          with_dtype(like.dtype, [&](auto dtype) { add<dtype>(terms, out.matrix().row(token, 0, out.size[1])); });
        }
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
