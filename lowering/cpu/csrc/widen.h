// Widens a piece of a packed weight for the tiles. It is never more than a panel, and stays in the cache.
#pragma once

#include "pack.h"

namespace ep_ops {

// `count` codes from an even one on, each at the low end of a word of its own.
template <int PerWord>
EP_INLINE Bits spread_codes(const char* source, int64_t count, Bits shifts) {
  constexpr int64_t kBytes = kLanes * 4 / PerWord;
  char raw[kBytes];
  if (__builtin_expect(count < kLanes, 0)) {
    std::fill_n(raw, kBytes, 0);
    std::copy_n(source, cdiv(count * 4, PerWord), raw);
    source = raw;
  }
  if constexpr (PerWord == 4) return extend_bytes(source);
  uint32_t words[2] = {};
  std::memcpy(words, source, least(kBytes, sizeof words));
  return (lanes() < 8 ? Bits{} + words[0] : Bits{} + words[1]) >> shifts;
}

// [rows, columns] as it lies -> [rows, kPanel] in fp32, with zeros past `columns`.
template <Code C>
void widen_rows(const Packed& weight, int64_t rows, int64_t columns, float* out) {
  const Decoder<C> decoder(weight.all->table());
  const Scales scales(weight);
  const Bits shifts = (lanes() % 8 ^ static_cast<uint32_t>(weight.all->high_first)) * 4;
  const int64_t stride = weight.row_stride();
  // As many columns at a time as one vector of scales covers.
  const int64_t chunk = weight.block_column(kPanel - 1) - weight.block_column(0) < kLanes ? kPanel : kLanes;
  for (int64_t first = 0; first < kPanel; first += chunk) {
    const int64_t count = least(chunk, columns - first), block = weight.block_column(first);
    Bits blocks[kTileVectors] = {};
    for (int64_t j = 0; j < count; ++j) blocks[j / kLanes][j % kLanes] = weight.block_column(first + j) - block;
    const char* source = count > 0 ? weight.from(0, first).bytes(0) : nullptr;
    Affine affine;
    for (int64_t i = 0, block_end = 0; i < rows; ++i) {
      if (i == block_end && count > 0) {
        affine = scales.at(i, block);
        block_end = (weight.block_row(i) + 1) * weight.all->block_rows - weight.row;
      }
      EP_UNROLL for (int64_t j = 0; j < kPanel; j += kLanes) {
        if (j >= chunk) break;
        Vec values{};
        if (j < count) {
          const char* codes = source + i * stride + j * 4 / decoder.kPerWord;
          const Bits words = spread_codes<decoder.kPerWord>(codes, count - j, shifts);
          const Vec scale = decoder.scales(permute(affine.scale, blocks[j / kLanes]), words);
          values = fma(decoder.levels(words, 0), scale, permute(affine.offset, blocks[j / kLanes]));
          if (count - j < kLanes) values = first_lanes(values, count - j);
        }
        store(out + i * kPanel + first + j, values);
      }
    }
  }
}

inline void widen(const Packed& weight, int64_t rows, int64_t columns, float* out) {
  with_code(weight.all->code, [&](auto code) { widen_rows<code>(weight, rows, columns, out); });
}

// [rows, columns] as it lies, of any size, into a plain matrix.
inline void widen_into(const Packed& weight, int64_t rows, int64_t columns, const Matrix& target) {
  float* const buffer = Workspace::of_thread().widened;
  for (int64_t i = 0; i < rows; i += kPanel) {
    for (int64_t j = 0; j < columns; j += kPanel) {
      const int64_t height = least(kPanel, rows - i), width = least(kPanel, columns - j);
      widen(weight.from(i, j), height, width, buffer);
      copy(dense_matrix(buffer, Dtype::kF32, kPanel), target.from(i, j), height, width);
    }
  }
}

// Up to kLanes lines [lines, depth] -> [words, kPanel]. The words of codes are transposed before they are widened,
// which takes an eighth or a quarter of the shuffles. Each must lie inside one block.
template <bool Pairs, Code C>
void transpose_codes(const Packed& weight, int64_t lines, int64_t depth, float* out) {
  const Decoder<C> decoder(weight.all->table());
  const Scales scales(weight);
  constexpr int64_t kCodes = Decoder<C>::kPerWord;
  const int64_t flip = weight.all->high_first, block_size = weight.all->block_columns;
  int64_t block = weight.block_column(0), block_end = (block + 1) * block_size - weight.column, held = 0;
  Vec by_block[2][kLanes];  // the scales and offsets of the next kLanes blocks
  const auto transpose_scales = [&] {
    for (int64_t i = 0; i < kLanes; ++i) {
      const Affine affine = i < lines ? scales.at(i, block) : Affine{};
      by_block[0][i] = affine.scale;
      by_block[1][i] = affine.offset;
    }
    for (int part = 0; part < (scales.has_offsets() ? 2 : 1); ++part) transpose(by_block[part]);
    held = block;
  };
  transpose_scales();
  for (int64_t k = 0; k < depth; k += kLanes * kCodes) {
    const int64_t bytes = weight.bytes_for(depth - k), stride = weight.row_stride();
    const char* source = weight.from(0, k).bytes(0);
    Vec square[kLanes];
    if (lines == kLanes && bytes >= int64_t{sizeof(Vec)}) {
      EP_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(source + i * stride);
    } else {
      for (int i = 0; i < kLanes; ++i) square[i] = i < lines ? load_bytes(source + i * stride, bytes) : Vec{};
    }
    transpose(square);
    for (int64_t i = 0, at = k; i < kLanes && at < depth; ++i, at += kCodes) {
      if (at >= block_end) {
        block_end += block_size;
        if (++block == held + kLanes) transpose_scales();
      }
      const auto words = bit_cast<Bits>(square[i]);
      const Vec scale = decoder.scales(by_block[0][block - held], words), offset = by_block[1][block - held];
      float* const target = out + at / kPerWord<Pairs> * kPanel;
      EP_UNROLL for (int j = 0; j < kCodes; j += 2) {
        const Vec low = fma(decoder.levels(words, j), scale, offset);
        const Vec high = fma(decoder.levels(words, j + 1), scale, offset);
        if constexpr (Pairs) {
          store(target + j / 2 * kPanel, bf16_bits(low) << 16 * flip | bf16_bits(high) << (16 - 16 * flip));
        } else {
          store(target + (j + flip) * kPanel, low);
          store(target + (j + 1 - flip) * kPanel, high);
        }
      }
    }
  }
}

// As pack_panel, of an operand that may be packed or need rounding.
template <bool Pairs>
void fill_panel(const Operand& operand, int64_t lines, int64_t depth, float* out) {
  const Packed& weight = operand.packed;
  if (!weight) {
    pack_panel<Pairs>(operand, lines, depth, out);
    if (Pairs || operand.rounding == Dtype::kF32) return;  // pairs are rounded already
    return with_dtype(operand.rounding, [&](auto dtype) {
      for (int64_t j = 0; j < depth * kPanel; j += kLanes) store(out + j, rounded_to(dtype, load(out + j)));
    });
  }
  if (operand.by_depth && !Pairs) return widen(weight, depth, lines, out);
  if (!operand.by_depth && weight.all->block_columns % per_word(weight.all->code) == 0) {
    for (int64_t first = 0; first < kPanel; first += kLanes) {
      const Packed some = weight.from(least(first, lines - 1), 0);
      const int64_t count = std::clamp<int64_t>(lines - first, 0, kLanes);
      with_code(weight.all->code, [&](auto code) { transpose_codes<Pairs, code>(some, count, depth, out + first); });
    }
    return;
  }
  float* const buffer = Workspace::of_thread().widened;
  const Operand plain{dense_matrix(buffer, Dtype::kF32, kPanel), operand.by_depth};
  for (int64_t k = 0; k < depth; k += kPanel) {
    const int64_t count = least(kPanel, depth - k);
    widen(operand.from(0, k).packed, operand.by_depth ? count : lines, operand.by_depth ? lines : count, buffer);
    pack_panel<Pairs>(plain, lines, count, out + k / kPerWord<Pairs> * kPanel);
  }
}

}  // namespace ep_ops
