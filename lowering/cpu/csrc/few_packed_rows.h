// A few rows times a packed weight [columns, depth]. The codes are widened in registers, in the order in which their
// words hold them, and the rows are put in that order once.
#pragma once

#include "few_rows.h"

namespace ep_ops {

constexpr int64_t kFewPackedRows = 2 * int64_t{kPackedRows};

// A step is the codes of one vector of words. The rows are padded to whole steps.
inline int64_t packed_rows_stride(int64_t depth) { return round_up(depth, 8 * int64_t{kLanes}) + kLineWords; }
inline int64_t scales_stride(const Packed& weight) { return round_up(weight.all->scale.size[2], kLanes) + kLanes; }

inline bool suits_few_packed_rows(const Operand& weight, int64_t rows, int64_t depth) {
  const int64_t block = weight.packed.all->block_columns, stride = scales_stride(weight.packed);
  return !weight.by_depth && rows <= kFewPackedRows && (block & (block - 1)) == 0 &&
         block >= per_word(weight.packed.all->code) && rows * packed_rows_stride(depth) <= Workspace::kRowWords &&
         (2 * int64_t{kStreams} + kFewPackedRows) * stride <= Workspace::kWidenedWords;
}

// What the tiles of one product share.
struct PackedDots {
  const float* rows;
  const float* scales;  // [kStreams, scales_stride], of the columns at hand
  int64_t rows_stride, scales_stride, depth, bytes;
  int block_bits;  // of the block's size
  Bits blocks;     // of a step's words, counted from its first
};

template <Code C, int Rows>
void packed_dot_tile(const Decoder<C>& given, const PackedDots& dots, const Streams& streams, int64_t first) {
  constexpr int64_t kCodes = Decoder<C>::kPerWord, kLead = 32 * int64_t{kCacheLine};
  const Decoder<C> decoder = given;
  const float* rows = dots.rows + first * dots.rows_stride;
  Vec total[Rows][kStreams] = {};
  for (int64_t k = 0, at = 0; k < dots.depth; k += kLanes * kCodes, at += sizeof(Vec)) {
    Bits words[kStreams];
    Vec scale[kStreams], unscaled[kStreams];
    if (__builtin_expect(at + int64_t{sizeof(Vec)} <= dots.bytes, 1)) {
      EP_UNROLL for (int s = 0; s < kStreams; ++s) words[s] = load<Bits>(streams.weights[s] + at);
    } else {
      EP_UNROLL for (int s = 0; s < kStreams; ++s) {
        words[s] = bit_cast<Bits>(load_bytes(streams.weights[s] + at, dots.bytes - at));
      }
    }
    EP_UNROLL for (int s = 0; s < kStreams; ++s) {
      prefetch(bit_cast<uintptr_t>(streams.weights[s]) + at + kLead);
      const Vec by_block = load(dots.scales + s * dots.scales_stride + (k >> dots.block_bits));
      scale[s] = decoder.scales(permute(by_block, dots.blocks), words[s]);
    }
    EP_UNROLL for (int j = 0; j < kCodes; ++j) {
      EP_UNROLL for (int s = 0; s < kStreams; ++s) {
        const Vec level = decoder.at(words[s], j);
        if constexpr (Rows == 1) {  // one product with the scale serves the whole word
          const Vec left = load(rows + k + j * kLanes);
          unscaled[s] = j == 0 ? left * level : fma(left, level, unscaled[s]);
          if (j == kCodes - 1) total[0][s] = fma(unscaled[s], scale[s], total[0][s]);
        } else {
          const Vec value = level * scale[s];
          EP_UNROLL for (int i = 0; i < Rows; ++i) {
            total[i][s] = fma(load(rows + i * dots.rows_stride + k + j * kLanes), value, total[i][s]);
          }
        }
      }
    }
  }
  EP_UNROLL for (int s = 0; s < kStreams; ++s) {
    EP_UNROLL for (int i = 0; i < Rows; ++i) streams.sums[s][(first + i) * kStrip] = sum(total[i][s]);
  }
}

template <Code C, int... Less>
constexpr auto packed_dots_by_height(std::integer_sequence<int, Less...> /*heights*/) {
  return std::array{&packed_dot_tile<C, Less + 1>...};
}

// Each step of `row` as vectors that hold one code's place in every word.
template <int Codes>
void order_as_words(const Row& row, int64_t flip, float* out) {
  for (int64_t k = 0; k < row.size; k += int64_t{kLanes} * Codes) {
    Vec values[Codes], next[Codes];
    EP_UNROLL for (int64_t j = 0; j < Codes; ++j) values[j] = row.get(k + j * kLanes);
    EP_UNROLL for (int round = 1; round < Codes; round *= 2) {
      EP_UNROLL for (int j = 0; j < Codes; j += 2) unzip(values[j], values[j + 1], next[j / 2], next[(j + Codes) / 2]);
      EP_UNROLL for (int j = 0; j < Codes; ++j) values[j] = next[j];
    }
    EP_UNROLL for (int64_t j = 0; j < Codes; ++j) store(out + k + (j ^ flip) * kLanes, values[j]);
  }
}

// The sum of each block of `row`, and zeros up to `count`. A block's offset multiplies just that.
inline void sum_blocks(const Row& row, int64_t block, int64_t count, float* out) {
  std::fill_n(out, count, 0.F);
  const int64_t width = least(block, kLanes);
  for (int64_t k = 0; k < row.size; k += width) out[k / block] += sum(first_lanes(row.get(k), width));
}

template <Code C>
void dot_packed_columns(const Product& p, Workspace& space) {
  static constexpr auto kTiles = packed_dots_by_height<C>(std::make_integer_sequence<int, kPackedRows>{});
  const Packed weight = p.b.packed;
  const Decoder<C> decoder(weight.all->levels.as<float>());
  const Scales scales(weight, decoder.kUnit);
  const int64_t block = weight.all->block_columns, stride = scales_stride(weight), blocks = stride - kLanes;
  const int block_bits = __builtin_ctzll(block);
  float *const by_block = space.widened, *const offsets = by_block + kStreams * stride;
  float* const block_sums = offsets + kStreams * stride;
  const Bits word_blocks = lanes() * decoder.kPerWord >> least(block_bits, 31);
  const PackedDots dots{space.rows, by_block,   packed_rows_stride(p.depth), stride, p.depth, weight.bytes_for(p.depth),
                        block_bits, word_blocks};
  std::fill_n(by_block, kStreams * stride, 0.F);
  for (int64_t i = 0; i < p.rows; ++i) {
    const Row row = p.a.matrix.row(i, 0, p.depth);
    order_as_words<decoder.kPerWord>(row, weight.all->high_first, space.rows + i * dots.rows_stride);
    if (scales.has_offsets()) sum_blocks(row, block, blocks, block_sums + i * stride);
  }
  const int64_t tiles = cdiv(p.rows, kPackedRows), height = cdiv(p.rows, tiles);
  for_each_streams(p, space, weight.bytes(0), weight.row_stride(), [&](const Streams& streams) {
    for (int s = 0; s < kStreams; ++s) {
      const int64_t row = weight.block_row(streams.columns[s]);
      scales.prefetch_row(row + 8);
      for (int64_t b = 0; b < blocks; b += kLanes) {
        const Affine affine = scales.at(row, b);
        store(by_block + s * stride + b, affine.scale);
        if (scales.has_offsets()) store(offsets + s * stride + b, affine.offset);
      }
    }
    for (int64_t i = 0; i < p.rows; i += height) kTiles[least(height, p.rows - i) - 1](decoder, dots, streams, i);
    for (int s = 0; scales.has_offsets() && s < kStreams; ++s) {
      for (int64_t i = 0; i < p.rows; ++i) {
        Vec total{};
        for (int64_t b = 0; b < blocks; b += kLanes) {
          total = fma(load(offsets + s * stride + b), load(block_sums + i * stride + b), total);
        }
        streams.sums[s][i * kStrip] += sum(total);
      }
    }
  });
}

inline void multiply_few_packed_rows(const Product& p, Workspace& space) {
  with_code(p.b.packed.all->code, [&](auto code) { dot_packed_columns<code>(p, space); });
}

}  // namespace ep_ops
