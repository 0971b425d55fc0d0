// A few rows times a packed weight [columns, depth]. The codes are widened in registers, in the order in which their
// words hold them, and the rows are put in that order once.
#pragma once

#include "few_rows.h"
#include "widen.h"

namespace ep_ops {

constexpr int64_t kFewPackedRows = 2 * int64_t{kPackedRows};

// A step is the codes of one vector of words. The rows are padded to whole steps.
inline int64_t packed_rows_stride(int64_t depth) { return round_up(depth, 8 * int64_t{kLanes}) + kLineWords; }

constexpr int64_t kPackedLead = 16 * int64_t{kCacheLine};
constexpr int64_t kStreamColumns = 16;  // a stream reads this many at a time, and converts their scales together

inline bool suits_few_packed_rows(const Operand& weight, int64_t rows, int64_t depth) {
  const Packing& all = *weight.packed.all;
  const int64_t block = all.block_columns, scales = (2 * kStreams + kFewPackedRows) * (all.scale.size[2] + 2 * kLanes);
  return !weight.by_depth && rows <= kFewPackedRows && (block & (block - 1)) == 0 && block >= per_word(all.code) &&
         rows * packed_rows_stride(depth) <= Workspace::kRowWords && scales <= Workspace::kWidenedWords;
}

// Some adjacent columns for each stream.
struct PackedStreams {
  Streams first;
  int64_t columns;
  float *scales[kStreams], *offsets[kStreams];  // [columns, blocks]
};

// What the tiles of one product share.
struct PackedDots {
  int64_t rows_stride, weight_stride, blocks, depth, bytes;
  int block_bits;    // of the block's size
  Bits word_blocks;  // of a step's words, counted from its first
};

// The streams' columns, dotted with the ordered `rows`, which are the product's from `first` on.
template <Code C, int Rows>
void packed_dot_tile(const Decoder<C>& given, const PackedDots& shared, const PackedStreams& streams, const float* rows,
                     int64_t first) {
  constexpr int kCodes = Decoder<C>::kPerWord;
  constexpr bool kByStream = C == Code::kNibbles && kLanes == 8;  // AVX2's table needs most of the registers
  const Decoder<C> decoder = given;                               // copies, which the stores cannot alias
  const PackedDots dots = shared;
  for (int64_t column = 0; column < streams.columns; ++column) {
    const char* weights[kStreams];
    const float* scales[kStreams];
    EP_UNROLL for (int s = 0; s < kStreams; ++s) {
      weights[s] = streams.first.weights[s] + column * dots.weight_stride;
      scales[s] = streams.scales[s] + column * dots.blocks;
    }
    Vec total[Rows][kStreams] = {};
    for (int64_t k = 0, at = 0; k < dots.depth; k += int64_t{kLanes} * kCodes, at += sizeof(Vec)) {
      Bits words[kStreams];
      Vec scale[kStreams], unscaled[kStreams];
      EP_UNROLL for (int s = 0; s < kStreams; ++s) {
        prefetch_near(bit_cast<uintptr_t>(weights[s]) + at + kPackedLead);
        scale[s] = permute(load(scales[s] + (k >> dots.block_bits)), dots.word_blocks);
      }
      if (__builtin_expect(at + int64_t{sizeof(Vec)} <= dots.bytes, 1)) {
        EP_UNROLL for (int s = 0; s < kStreams; ++s) words[s] = load<Bits>(weights[s] + at);
      } else {
        EP_UNROLL for (int s = 0; s < kStreams; ++s) {
          words[s] = bit_cast<Bits>(load_bytes(weights[s] + at, dots.bytes - at));
          scale[s] = first_lanes(scale[s], cdiv(dots.bytes - at, 4));
        }
      }
      EP_UNROLL for (int s = 0; s < kStreams; ++s) scale[s] = decoder.scales(scale[s], words[s]);
      EP_UNROLL for (int n = 0; n < kCodes * kStreams; ++n) {
        const int s = kByStream ? n / kCodes : n % kStreams, j = kByStream ? n % kCodes : n / kStreams;
        const Vec level = decoder.at(words[s], j);
        if constexpr (Rows == 1) {  // one product with the scale serves the whole word
          const Vec left = load(rows + k + j * int64_t{kLanes});
          unscaled[s] = j == 0 ? left * level : fma(left, level, unscaled[s]);
          if (j == kCodes - 1) total[0][s] = fma(unscaled[s], scale[s], total[0][s]);
        } else {
          const Vec value = level * scale[s];
          EP_UNROLL for (int i = 0; i < Rows; ++i) {
            total[i][s] = fma(load(rows + i * dots.rows_stride + k + j * int64_t{kLanes}), value, total[i][s]);
          }
        }
      }
    }
    EP_UNROLL for (int s = 0; s < kStreams; ++s) {
      EP_UNROLL for (int i = 0; i < Rows; ++i) {
        streams.first.sums[s][(first + i) * kStrip + column] = sum(total[i][s]) * decoder.kUnit;
      }
    }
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

// The sum of each block of `row`. A block's offset multiplies just that.
inline void sum_blocks(const Row& row, int64_t block, int64_t blocks, float* out) {
  std::fill_n(out, blocks, 0.F);
  const int64_t width = least(block, kLanes);
  for (int64_t k = 0; k < row.size; k += width) out[k / block] += sum(first_lanes(row.get(k), width));
}

inline void add_offsets(const PackedStreams& streams, const float* block_sums, int64_t rows, int64_t blocks) {
  for (int s = 0; s < kStreams; ++s) {
    for (int64_t column = 0; column < streams.columns; ++column) {
      for (int64_t i = 0; i < rows; ++i) {
        Vec total{};
        for (int64_t b = 0; b < blocks; b += kLanes) {
          const Vec terms = load(streams.offsets[s] + column * blocks + b) * load(block_sums + i * blocks + b);
          total += first_lanes(terms, blocks - b);
        }
        streams.first.sums[s][i * kStrip + column] += sum(total);
      }
    }
  }
}

template <Code C>
void dot_packed_columns(const Product& p, Workspace& space) {
  static constexpr auto kTiles = packed_dots_by_height<C>(std::make_integer_sequence<int, kPackedRows>{});
  const Packed weight = p.b.packed;
  const Decoder<C> decoder(weight.all->table());
  const Scales scales(weight);
  const int64_t block = weight.all->block_columns, blocks = weight.all->scale.size[2];
  const int block_bits = __builtin_ctzll(block);
  const Bits word_blocks = lanes() * decoder.kPerWord >> least(block_bits, 31);
  const PackedDots dots{packed_rows_stride(p.depth), weight.row_stride(), blocks,     p.depth,
                        weight.bytes_for(p.depth),   block_bits,          word_blocks};
  float* const block_sums = space.widened;
  for (int64_t i = 0; i < p.rows; ++i) {
    const Row row = p.a.matrix.row(i, 0, p.depth);
    order_as_words<decoder.kPerWord>(row, weight.all->high_first, space.rows + i * dots.rows_stride);
    if (scales.has_offsets()) sum_blocks(row, block, blocks, block_sums + i * blocks);
  }

  // The columns fall into pieces, and each stream takes a quarter of those.
  const int64_t halves = p.partner != 0 ? 2 : 1, taken = round_up(kFewPackedRows * blocks, kLanes);
  const int64_t capacity = (Workspace::kWidenedWords - taken) / (2 * kStreams);
  int64_t width = least(kStreamColumns, p.count & -p.count);  // a power of two that divides them
  while (width > 1 && (width * kStreams > halves * p.count || width * blocks + 2 * kLanes > capacity)) width /= 2;
  const int64_t in_half = p.count / width, each = cdiv(halves * in_half, kStreams);
  const int64_t height = cdiv(p.rows, cdiv(p.rows, kPackedRows)), spacing = round_up(width * blocks, kLanes) + kLanes;
  float unused[kFewPackedRows * kStrip];  // for a stream that has no piece left
  PackedStreams streams{{}, width, {}, {}};
  int64_t columns[kStreams];
  for (int64_t step = 0; step < each; ++step) {
    for (int s = 0; s < kStreams; ++s) {
      const int64_t piece = least(s * each + step, halves * in_half - 1), half = piece >= in_half ? 1 : 0;
      const int64_t j = (piece - half * in_half) * width, run = j / kRun * halves + half;
      const int64_t column = p.column(run) + j % kRun;
      streams.first.weights[s] = weight.bytes(column);
      streams.first.sums[s] = piece == s * each + step ? space.run_sums(run) + j % kRun : unused;
      streams.scales[s] = space.widened + taken + s * spacing;
      streams.offsets[s] = streams.scales[s] + kStreams * spacing;
      columns[s] = column;
      if (step > 0) continue;
      scales.prefetch_rows(column, width);
      for (int64_t at = 0; at < kPackedLead; at += kCacheLine) prefetch(bit_cast<uintptr_t>(weight.bytes(column)) + at);
    }
    for (int s = 0; s < kStreams; ++s) {
      scales.read_rows(columns[s], width, streams.scales[s], streams.offsets[s]);
      scales.prefetch_rows(columns[s] + width, width);
    }
    for (int64_t i = 0; i < p.rows; i += height) {
      kTiles[least(height, p.rows - i) - 1](decoder, dots, streams, space.rows + i * dots.rows_stride, i);
    }
    if (scales.has_offsets()) add_offsets(streams, block_sums, p.rows, blocks);
  }
}

inline float widened_dot(const Row& row, const Packed& weight) {
  float values[kPanel];
  Vec total{};
  for (int64_t k = 0; k < row.size; k += kLanes) {
    if (k % kPanel == 0) widen(weight.from(0, k), 1, least(kPanel, row.size - k), values);
    total = fma(row.get(k), load(values + k % kPanel), total);
  }
  return sum(total);
}

// The tiles apply scales and units last, so a sum can overflow on its way to a result that fits. Those are done again.
inline void multiply_few_packed_rows(const Product& p, Workspace& space) {
  with_code(p.b.packed.all->code, [&](auto code) { dot_packed_columns<code>(p, space); });
  for (int64_t run = 0; run < p.runs(); ++run) {
    for (int64_t i = 0, width = p.width(run); i < p.rows; ++i) {
      float* const sums = space.run_sums(run) + i * kStrip;
      Vec zeros{};  // or NaN
      for (int64_t j = 0; j < width; j += kLanes) zeros += first_lanes(load(sums + j), width - j) * 0;
      for (int64_t j = sum(zeros) == 0 ? width : 0; j < width; ++j) {
        if (__builtin_isfinite(sums[j])) continue;
        sums[j] = widened_dot(p.a.matrix.row(i, 0, p.depth), p.b.packed.from(p.column(run) + j, 0));
      }
    }
  }
}

}  // namespace ep_ops
