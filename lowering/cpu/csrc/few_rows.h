// The GEMM of a few rows, as in decoding. It is bound by memory, so it reads the weight once, where it lies.
#pragma once

#include <array>
#include <utility>

#include "pack.h"

namespace ep_ops {

constexpr int64_t kFewRows = 3 * int64_t{kDotRows};
constexpr int kStreams = 4;  // distant rows that are read together: one stream alone does not reach the bandwidth

inline int64_t few_rows_stride(int64_t depth) { return round_up(depth, kLineWords) + kLineWords; }

inline bool suits_few_rows(const Operand& weight, int64_t rows, int64_t depth) {
  const int64_t limit = weight.by_depth ? kDotRows : kFewRows;
  return rows <= limit && weight.matrix.dense() && rows * few_rows_stride(depth) <= Workspace::kRowWords;
}

struct Streams {
  char* weights[kStreams];
  float* sums[kStreams];
};

template <Dtype Source>
constexpr bool kDotsPairs = kHasPairs && (Source == Dtype::kBf16);

template <Dtype Source>
EP_INLINE Vec as_multiplied(Dtype rounding, Vec weights) {
  return Source == Dtype::kF32 ? rounded_to(rounding, weights) : weights;
}

// The weight's row that lies `column` rows after each stream's start, dotted with the packed rows from `first` on.
template <Dtype Source, int Rows>
void dot_tile(const Streams& starts, int64_t column, const Operand& weight, const float* packed, int64_t first,
              int64_t depth) {
  constexpr bool kPairs = kDotsPairs<Source>;
  constexpr int64_t kSize = float_size(Source), kLine = kCacheLine / kSize, kStep = kLanes * kPerWord<kPairs>;
  constexpr int64_t kLead = 32 * int64_t{kCacheLine};
  const int64_t stride = few_rows_stride(depth);
  const float* rows = packed + first * stride;
  const Dtype rounding = weight.rounding;
  Streams streams;
  EP_UNROLL for (int s = 0; s < kStreams; ++s) {
    streams.weights[s] = starts.weights[s] + column * weight.matrix.row_stride;
    streams.sums[s] = starts.sums[s] + column;
  }
  Vec total[Rows][kStreams] = {};
  const auto times = [&](int64_t row, int64_t k, Vec weights, Vec plus) __attribute__((always_inline)) {
    return fma_words<kPairs>(load(rows + row * stride + (k >> (kPairs ? 1 : 0))), weights, plus);
  };
  int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
    EP_UNROLL for (const char* weights : streams.weights) prefetch(bit_cast<uintptr_t>(weights) + k * kSize + kLead);
    EP_UNROLL for (int64_t j = 0; j < kLine; j += kStep) {
      EP_UNROLL for (int s = 0; s < kStreams; ++s) {
        const char* source = streams.weights[s] + (k + j) * kSize;
        const Vec weights = kPairs ? load(source) : as_multiplied<Source>(rounding, load_as(Source, source));
        EP_UNROLL for (int i = 0; i < Rows; ++i) total[i][s] = times(i, k + j, weights, total[i][s]);
      }
    }
  }
  EP_UNROLL for (int s = 0; s < kStreams; ++s) {
    EP_UNROLL for (int i = 0; i < Rows; ++i) streams.sums[s][(first + i) * kStrip] = sum(total[i][s]);
  }
  for (; k < depth; k += kStep) {
    for (int s = 0; s < kStreams; ++s) {
      const Vec weights =
          as_multiplied<Source>(rounding, words_along<kPairs>({streams.weights[s], Source, kSize, depth}, k));
      for (int i = 0; i < Rows; ++i) streams.sums[s][(first + i) * kStrip] += sum(times(i, k, weights, Vec{}));
    }
  }
}

template <Dtype Source, int... Less>
constexpr auto dots_by_height(std::integer_sequence<int, Less...> /*heights*/) {
  return std::array{&dot_tile<Source, Less + 1>...};
}

// A weight [columns, depth].
template <Dtype Source>
void dot_columns(const Product& p, Workspace& space) {
  static constexpr auto kTiles = dots_by_height<Source>(std::make_integer_sequence<int, kDotRows>{});
  const int64_t columns = p.partner != 0 ? 2 * p.count : p.count, each = cdiv(columns, kStreams);
  float unused[kFewRows * kStrip];  // for a stream that has run out, and reads the last column again
  Streams streams{};
  for (int64_t step = 0; step < each;) {
    int64_t adjacent = each - step;  // the columns that every stream can take before it leaves its run
    for (int s = 0; s < kStreams; ++s) {
      const int64_t index = least(s * each + step, columns - 1), half = index >= p.count ? 1 : 0;
      const int64_t j = index - half * p.count, run = p.partner != 0 ? j / kRun * 2 + half : j / kRun;
      streams.weights[s] = p.b.matrix.at(p.column(run) + j % kRun, 0);
      streams.sums[s] = s * each + step < columns ? space.run_sums(run) + j % kRun : unused;
      adjacent = least(adjacent, p.width(run) - j % kRun);
    }
    for (int64_t column = 0; column < adjacent; ++column, ++step) {
      for (int64_t i = 0; i < p.rows; i += kDotRows) {
        kTiles[least(kDotRows, p.rows - i) - 1](streams, column, p.b, space.rows, i, p.depth);
      }
    }
  }
}

// Adds `Depths` rows of a weight [depth, columns], from row k on and scaled, to the sums.
template <Dtype Source, int Depths>
void add_scaled_rows(const Product& p, Workspace& space, int64_t k) {
  constexpr int64_t kSize = float_size(Source), kLead = 16;
  const int64_t stride = few_rows_stride(p.depth), rows = p.rows, row_stride = p.b.matrix.row_stride;
  for (int64_t run = 0; run < p.runs(); ++run) {
    const int64_t width = p.width(run);
    const char* source = p.b.matrix.at(k, p.column(run));
    float* const sums = space.run_sums(run);
    for (int64_t j = 0; j < width; j += kLanes, source += kLanes * kSize) {
      Vec weights[Depths];
      if (j * kSize % kCacheLine == 0) {
        EP_UNROLL for (int d = 0; d < Depths; ++d) prefetch(bit_cast<uintptr_t>(source) + (d + kLead) * row_stride);
      }
      if (j + kLanes <= width) {
        EP_UNROLL for (int d = 0; d < Depths; ++d) weights[d] = load_as(Source, source + d * row_stride);
      } else {
        EP_UNROLL for (int d = 0; d < Depths; ++d) weights[d] =
            load_each(Source, source + d * row_stride, kSize, width - j);
      }
      EP_UNROLL for (Vec& each : weights) each = as_multiplied<Source>(p.b.rounding, each);
      for (int64_t i = 0; i < rows; ++i) {
        Vec total = k == 0 ? Vec{} : load(sums + i * kStrip + j);
        EP_UNROLL for (int d = 0; d < Depths; ++d) total =
            fma(splat(space.rows[i * stride + k + d]), weights[d], total);
        store(sums + i * kStrip + j, total);
      }
    }
  }
}

inline void multiply_few_rows(const Product& p, Workspace& space) {
  with_dtype(p.b.matrix.dtype, [&](auto dtype) {
    const auto pack = p.b.by_depth ? pack_lines<false> : pack_lines<kDotsPairs<dtype>>;
    pack(p.a.matrix, p.rows, p.depth, space.rows, few_rows_stride(p.depth));
    if (p.b.by_depth) {
      int64_t k = 0;
      for (; k + kStreams <= p.depth; k += kStreams) add_scaled_rows<dtype, kStreams>(p, space, k);
      for (; k < p.depth; ++k) add_scaled_rows<dtype, 1>(p, space, k);
    } else {
      dot_columns<dtype>(p, space);
    }
  });
}

}  // namespace ep_ops
