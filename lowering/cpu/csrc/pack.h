// Copies a piece of an operand into the order in which a tile reads it. A word is one fp32 value or, with Pairs, two
// bf16 values that follow each other along the depth. Whatever lies past an edge becomes zero.
#pragma once

#include "product.h"

namespace ep_ops {

template <bool Pairs>
constexpr int kPerWord = Pairs ? 2 : 1;

template <bool Pairs>
EP_INLINE Vec fma_words(Vec a, Vec b, Vec c) {
  return Pairs ? fma_pairs(a, b, c) : fma(a, b, c);
}

// A block's first span has had no time to be prefetched, so the copy asks for its own rows a little ahead.
constexpr int64_t kRowsAhead = 4;

// Two vectors as the bf16 pairs of one.
EP_INLINE Vec as_pairs(Vec first, Vec second) {
#if defined(__AVX512BF16__)  // this flushes subnormal numbers, as the multiply-add of pairs does anyway
  return bit_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
#else
  const Halves halves[2] = {truncate(bf16_bits(first)), truncate(bf16_bits(second))};
  return load(halves);
#endif
}

// The words of a row that runs along the depth, from element `at` on.
template <bool Pairs>
EP_INLINE Vec words_along(const Row& row, int64_t at) {
  if constexpr (!Pairs) return row.get(at);
  if (row.dtype == Dtype::kBf16 && row.dense() && at + 2 * int64_t{kLanes} <= row.size) return load(row.data + 2 * at);
  return as_pairs(row.get(at), row.get(at + kLanes));
}

// The words of several lines, from the rows at one depth and at the next.
template <bool Pairs>
EP_INLINE Vec words_across(const Row& row, const Row& next, int64_t at) {
  if constexpr (!Pairs) return row.get(at);
  const Vec earlier = row.get(at), later = next.get(at);
  if (row.dtype == Dtype::kBf16) return bit_cast<Vec>(bit_cast<Bits>(earlier) >> 16 | bit_cast<Bits>(later));
  return bit_cast<Vec>(bf16_bits(earlier) | bf16_bits(later) << 16);
}

// [lines, depth] -> [lines, words], in rows that are `stride` apart.
template <bool Pairs>
void pack_lines(const Matrix& source, int64_t lines, int64_t depth, float* out, int64_t stride) {
  constexpr int64_t kStep = kLanes * kPerWord<Pairs>;
  with_dtype(source.dtype, [&](auto dtype) {
    const int64_t whole = source.dense() && !Pairs ? depth - depth % kStep : 0;
    for (int64_t i = 0; i < lines; ++i) {
      const Row row{source.at(i, 0), dtype, source.column_stride, depth};
      float* target = out + i * stride;
      const auto ahead = bit_cast<uintptr_t>(source.at(least(i + kRowsAhead, lines - 1), 0));
      for (int64_t k = 0; k < whole; k += kStep) {
        prefetch(ahead + k * float_size(dtype));
        store(target + k, load_as(dtype, row.data + k * float_size(dtype)));
      }
      for (int64_t k = whole; k < depth; k += kStep) store(target + k / kPerWord<Pairs>, words_along<Pairs>(row, k));
    }
  });
}

// [depth, lines] -> [lines / Width, words, Width], in tiles that are `stride` apart. A store may run into the next
// word's place, which is written later, or a vector's length past the last.
template <bool Pairs, int Width>
void pack_depths(const Matrix& source, int64_t lines, int64_t depth, float* out, int64_t stride) {
  constexpr int64_t kReach = round_up(Width, kLanes);
  with_dtype(source.dtype, [&](auto dtype) {
    const int64_t tiles = cdiv(lines, Width);
    const int64_t whole = source.dense() && !Pairs && lines >= kReach ? (lines - kReach) / Width + 1 : 0;
    const Matrix from = source;  // a copy, which the stores cannot alias
    for (int64_t k = 0; k < depth; k += kPerWord<Pairs>) {
      const Row row{from.at(k, 0), dtype, from.column_stride, lines};
      const bool has_next = Pairs && k + 1 < depth;
      const Row next{has_next ? from.at(k + 1, 0) : nullptr, dtype, from.column_stride, has_next ? lines : 0};
      float* target = out + k / kPerWord<Pairs> * Width;
      const auto ahead = bit_cast<uintptr_t>(from.at(least(k + kRowsAhead, depth - 1), 0));
      for (int64_t tile = 0; tile < whole; ++tile, target += stride) {
        if constexpr (Width != kPanel) prefetch(ahead + tile * Width * float_size(dtype));
        EP_UNROLL for (int j = 0; j < Width; j += kLanes) {
          store(target + j, load_as(dtype, row.data + (tile * Width + j) * float_size(dtype)));
        }
      }
      for (int64_t tile = whole; tile < tiles; ++tile, target += stride) {
        EP_UNROLL for (int j = 0; j < Width; j += kLanes) {
          store(target + j, words_across<Pairs>(row, next, tile * Width + j));
        }
      }
    }
  });
}

// The whole squares of a dense [kLanes, depth] -> [words, kPanel]. Returns the depth that it has covered.
template <bool Pairs, Dtype Source>
int64_t transpose_squares(const char* first, int64_t line_stride, int64_t depth, float* out) {
  constexpr bool kAsWords = Source == Dtype::kBf16;  // transposing two values at once halves the shuffles
  constexpr int64_t kStep = kAsWords || Pairs ? 2 * kLanes : kLanes;
  int64_t k = 0;
  for (; k + kStep <= depth; k += kStep) {
    Vec square[kLanes];
    const char* source = first + k * float_size(Source);
    EP_UNROLL for (Vec& line : square) {
      line = kAsWords ? load(source) : load_as(Source, source);
      if constexpr (Pairs && !kAsWords) line = as_pairs(line, load_as(Source, source + kLanes * float_size(Source)));
      source += line_stride;
    }
    transpose(square);
    EP_UNROLL for (const Vec& words : square) {
      if constexpr (kAsWords && !Pairs) {
        store(out, earlier_of(words));
        out += kPanel;
      }
      store(out, kAsWords && !Pairs ? later_of(words) : words);
      out += kPanel;
    }
  }
  return k;
}

// Up to kPanel lines of the right operand -> [words, kPanel].
template <bool Pairs>
void pack_panel(const Operand& operand, int64_t lines, int64_t depth, float* out) {
  const Matrix& source = operand.matrix;
  if (operand.by_depth) return pack_depths<Pairs, kPanel>(source, lines, depth, out, 0);
  for (int64_t first = 0; first < kPanel; first += kLanes) {
    int64_t k = 0;
    if (source.dense() && source.gather == nullptr && first + kLanes <= lines) {
      with_dtype(source.dtype, [&](auto dtype) {
        if constexpr (!Pairs || dtype != Dtype::kF16) {
          k = transpose_squares<Pairs, dtype>(source.at(first, 0), source.row_stride, depth, out + first);
        }
      });
    }
    for (; k < depth; k += kLanes * kPerWord<Pairs>) {
      Vec square[kLanes] = {};
      for (int64_t i = 0; i < least(kLanes, lines - first); ++i) {
        square[i] = words_along<Pairs>(source.row(first + i, 0, depth), k);
      }
      transpose(square);
      for (int64_t i = 0; i < kLanes; ++i) store(out + (k / kPerWord<Pairs> + i) * kPanel + first, square[i]);
    }
  }
}

}  // namespace ep_ops
