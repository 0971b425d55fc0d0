// The GEMM of many rows. The rows are packed once for a block, and each panel of the weight just before its use,
// while the next one is prefetched. So no weight is ever copied whole.
//
// Each sum runs over the depth in order, in pieces of kBlockDepth words, however the work is cut. A row's bits thus
// depend on neither the other rows nor the threads.
#pragma once

#include <array>
#include <utility>

#include "widen.h"

namespace ep_ops {

constexpr int kStepsPerPrefetch = 4;
constexpr int kTwoTiles = 2 * kTileRows;  // rows that come by depth are packed this many side by side, in fewer stores

// A tile's share of the prefetches. Its position counts 256ths of an entry, which spreads them evenly.
struct Cursor {
  const uintptr_t* entries;
  int64_t position, step;
};

// `Vectors` are the first of the panel's.
template <bool Pairs, bool ByDepth, int Rows, int Vectors = kTileVectors>
void multiply_tile(const float* a, const float* b, int64_t words, float* sums, bool add, Cursor& cursor) {
  Vec total[Rows][Vectors] = {};
  const auto step = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
    EP_UNROLL for (int64_t j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes);
    EP_UNROLL for (int64_t i = 0; i < Rows; ++i) {
      const Vec left = splat(a[ByDepth ? i : i * Workspace::kRowStride]);
      EP_UNROLL for (int j = 0; j < Vectors; ++j) total[i][j] = fma_words<Pairs>(left, right[j], total[i][j]);
    }
    a += ByDepth ? kTwoTiles : 1;
    b += kPanel;
  };
  Cursor ahead = cursor;
  for (; words >= kStepsPerPrefetch; words -= kStepsPerPrefetch) {
    const uintptr_t address = ahead.entries[ahead.position >> 8];
    ahead.position += ahead.step;
    prefetch(address);
    prefetch(address + kCacheLine);
    EP_UNROLL for (int k = 0; k < kStepsPerPrefetch; ++k) step();
  }
  for (; words > 0; --words) step();
  cursor.position = ahead.position;
  EP_UNROLL for (int64_t i = 0; i < Rows; ++i) {
    EP_UNROLL for (int64_t j = 0; j < Vectors; ++j) {
      float* target = sums + i * kStrip + j * kLanes;
      store(target, add ? total[i][j] + load(target) : total[i][j]);
    }
  }
}

template <bool Pairs, int... Less>
constexpr auto tiles_by_height(std::integer_sequence<int, Less...> /*heights*/) {
  return std::array{&multiply_tile<Pairs, false, Less + 1>...};
}

// Adds a product's update to the sums of one strip. A tile's rows are few enough to pack just before their use.
inline void add_update(const Product& p, float* sums, int64_t strip) {
  static constexpr auto kTiles = tiles_by_height<false>(std::make_integer_sequence<int, kTileRows>{});
  Workspace& space = Workspace::of_thread();
  const auto idle = bit_cast<uintptr_t>(sums);
  Cursor cursor{&idle, 0, 0};
  for (int64_t run = 2 * strip; run < least(2 * strip + 2, p.runs()); ++run) {
    for (int64_t j = 0; j < p.width(run); j += kPanel) {
      for (int64_t k = 0; k < p.update.rank; k += kBlockDepth) {
        const int64_t depth = least(kBlockDepth, p.update.rank - k);
        pack_panel<false>(p.update.b.from(p.column(run) + j, k), least(kPanel, p.width(run) - j), depth, space.panel);
        for (int64_t i = 0; i < p.rows; i += kTileRows) {
          const int64_t height = least(kTileRows, p.rows - i);
          pack_lines<false>(p.update.rows.from(i, k), height, depth, space.widened, Workspace::kRowStride);
          kTiles[height - 1](space.widened, space.panel, depth, sums + i * kStrip + run % 2 * kRun + j, true, cursor);
        }
      }
    }
  }
}

inline void finish_strip(const Product& product, const Epilogue& epilogue, float* sums, int64_t strip) {
  if (product.update.rank > 0) add_update(product, sums, strip);
  const int64_t offset = strip * product.strip_step();
  epilogue.finish(sums, product.rows, product.first + offset, least(product.strip_step(), product.count - offset));
}

template <bool Pairs>
class Gemm {
 public:
  Gemm(const Product& product, const Epilogue& epilogue)
      : p_(product),
        epilogue_(epilogue),
        tiles_(cdiv(p_.rows, kTileRows)),
        span_(Workspace::kRowWords / piece_words() * kPiece) {}

  // As much of the rows' depth as the workspace holds, a span, is packed at once. Few rows thus read the weight from
  // end to end, and many rows keep their sums between spans.
  void run() {
    for (int64_t start = 0; start < p_.depth; start += span_) {
      const int64_t end = least(start + span_, p_.depth);
      for (int64_t k = start; k < end; k += kPiece) pack_rows(k, packed(k - start));
      for (int64_t run = 0; run < p_.runs(); ++run) {
        float* sums = space_.run_sums(p_.depth <= span_ ? run % 2 : run);
        for (int64_t k = start; k < end; k += kPiece) {
          plan_prefetches(run, k, start, end);
          multiply_run(run, k, packed(k - start), sums);
        }
        if (end == p_.depth && ends_strip(run)) finish_strip(p_, epilogue_, sums - run % 2 * kRun, run / 2);
      }
    }
  }

 private:
  static constexpr int64_t kPiece = kBlockDepth * kPerWord<Pairs>;

  int64_t piece_words() const { return round_up(p_.rows, kTwoTiles) * Workspace::kRowStride; }
  int64_t piece_depth(int64_t k) const { return least(kPiece, p_.depth - k); }
  float* packed(int64_t k) const { return space_.rows + k / kPiece * piece_words(); }
  bool ends_strip(int64_t run) const { return run % 2 == 1 || run + 1 == p_.runs(); }

  void pack_rows(int64_t k, float* out) const {
    const Matrix source = p_.a.from(0, k).matrix;
    if (p_.a.by_depth) {
      pack_depths<Pairs, kTwoTiles>(source, p_.rows, piece_depth(k), out, kTwoTiles * Workspace::kRowStride);
    } else {
      pack_lines<Pairs>(source, p_.rows, piece_depth(k), out, Workspace::kRowStride);
    }
  }

  // The next piece of the weight and, as a span or a strip nears its end, the next rows or the epilogue's memory.
  void plan_prefetches(int64_t run, int64_t k, int64_t start, int64_t end) const {
    Prefetches& list = space_.prefetches;
    list.clear();
    const bool run_ends = k + kPiece >= end, span_ends = run_ends && run + 1 == p_.runs();
    const int64_t next_run = span_ends ? 0 : run_ends ? run + 1 : run;
    const int64_t next_k = span_ends ? end : run_ends ? start : k + kPiece;
    if (next_k < p_.depth) list.add(p_.b.from(p_.column(next_run), next_k), p_.width(next_run), piece_depth(next_k));
    if (end < p_.depth) {
      const int64_t pieces = cdiv(end - start, kPiece), depth = least(span_, p_.depth - end);
      const int64_t share = cdiv(p_.a.by_depth ? depth : p_.rows, p_.runs() * pieces);
      const int64_t first = (run * pieces + (k - start) / kPiece) * share;
      if (p_.a.by_depth && first < depth) list.add(p_.a.from(0, end + first), p_.rows, least(share, depth - first));
      if (!p_.a.by_depth && first < p_.rows) list.add(p_.a.from(first, end), least(share, p_.rows - first), depth);
    } else if (run_ends && ends_strip(run)) {
      const int64_t offset = run / 2 * p_.strip_step();
      epilogue_.announce(list, p_.rows, p_.first + offset, least(p_.strip_step(), p_.count - offset));
    }
  }

  void multiply_run(int64_t run, int64_t k, const float* rows, float* sums) const {
    static constexpr auto kTiles = tiles_by_height<Pairs>(std::make_integer_sequence<int, kTileRows>{});
    const int64_t width = p_.width(run), words = cdiv(piece_depth(k), kPerWord<Pairs>);
    const int64_t slots = most(cdiv(width, kPanel) * tiles_ * (words / kStepsPerPrefetch), 1);
    const Prefetches& list = space_.prefetches;
    Cursor cursor{list.data(), 0, least((list.size() << 8) / slots, 256)};
    for (int64_t j = 0; j < width; j += kPanel) {
      fill_panel<Pairs>(p_.b.from(p_.column(run) + j, k), least(kPanel, width - j), piece_depth(k), space_.panel);
      int64_t i = 0;
      // One vector of columns, as of LoRA's rank, takes twice the rows. The order of each sum stays the same.
      for (; !p_.a.by_depth && width - j <= kLanes && i + kTwoTiles <= p_.rows; i += kTwoTiles) {
        multiply_tile<Pairs, false, kTwoTiles, 1>(rows + i * Workspace::kRowStride, space_.panel, words,
                                                  sums + i * kStrip + j, k > 0, cursor);
      }
      const int64_t left = p_.rows - i, tiles = cdiv(left, kTileRows);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        // Heights are even where they can be, because a tile of one or two rows waits for its own sums.
        const int64_t height = p_.a.by_depth ? kTileRows : left / tiles + (tile < left % tiles ? 1 : 0);
        const auto multiply = p_.a.by_depth ? multiply_tile<Pairs, true, kTileRows> : kTiles[height - 1];
        const int64_t beside = p_.a.by_depth ? i % kTwoTiles : 0;
        multiply(rows + (i - beside) * Workspace::kRowStride + beside, space_.panel, words, sums + i * kStrip + j,
                 k > 0, cursor);
        i += height;
      }
    }
  }

  const Product& p_;
  const Epilogue& epilogue_;
  Workspace& space_ = Workspace::of_thread();
  int64_t tiles_, span_;
};

}  // namespace ep_ops
