// Cuts the groups' GEMMs into blocks, so that every thread has work however the rows are routed.
#pragma once

#include "product.h"
#include "routes.h"

namespace ep_ops {

// Reading and packing a column of a weight takes about as long as multiplying it by this many rows.
constexpr int64_t kRowsPerWeight = 16;

inline double product_cost(int64_t rows, int64_t columns, int64_t depth) {
  if (rows == 0) return 0;
  return static_cast<double>((rows + kRowsPerWeight) * columns) * static_cast<double>(depth + kRowsPerWeight) / kLanes;
}

// Piece `index` of `pieces`, of `size` elements cut at multiples of `unit`, starts here.
inline int64_t cut(int64_t size, int64_t unit, int64_t pieces, int64_t index) {
  return least(cdiv(size, unit) * index / pieces * unit, size);
}

struct Block {
  Group group;
  int64_t row, rows, column, columns;  // `row` counts from the group's first
  double cost = 0;

  int64_t start() const { return group.start + row; }
};

// The result of one group's GEMM is [rows, columns]. A column with a partner counts once, and costs twice.
struct Extent {
  int64_t rows, columns, depth;
  bool partnered = false;

  double cost() const { return product_cost(rows, partnered ? 2 * columns : columns, depth); }
};

// Columns are cut at whole strips, so that an epilogue's partial sums do not depend on the threads.
inline void add_blocks(std::vector<Block>& blocks, const Group& group, const Extent& extent, double largest) {
  if (extent.rows == 0 || extent.columns == 0) return;
  const int64_t unit = extent.partnered ? kRun : kStrip, strips = cdiv(extent.columns, unit);
  int64_t down = cdiv(extent.rows, kBlockRows), across = cdiv(strips, kBlockColumns / kStrip);
  while (extent.cost() > largest * static_cast<double>(down * across)) {
    const bool tall = extent.rows / down >= 2 * kRowsPerWeight, wide = across < strips;
    if (!tall && !wide) break;
    ++(wide && (!tall || strips * kStrip / across >= extent.rows / down) ? across : down);
  }
  for (int64_t j = 0; j < across; ++j) {
    const int64_t column = cut(extent.columns, unit, across, j);
    const int64_t columns = cut(extent.columns, unit, across, j + 1) - column;
    for (int64_t i = 0; i < down; ++i) {
      const int64_t row = cut(extent.rows, kTileRows, down, i), rows = cut(extent.rows, kTileRows, down, i + 1) - row;
      blocks.push_back({group, row, rows, column, columns, product_cost(rows, columns, extent.depth)});
    }
  }
}

// Runs a task for each block. With the largest first, and several for each thread, the threads end close together.
inline void run_blocks(const Groups& groups, const std::function<Extent(const Group&)>& extent_of,
                       const std::function<void(const Block&)>& body) {
  double total = 0;
  for (const Group& group : groups) total += extent_of(group).cost();
  const int64_t threads = threads_for(total);
  const double largest = threads == 1 ? total : total / static_cast<double>(4 * threads);
  std::vector<Block> blocks;
  for (const Group& group : groups) add_blocks(blocks, group, extent_of(group), largest);
  std::stable_sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.cost > b.cost; });
  run_tasks(static_cast<int64_t>(blocks.size()), threads, [&](int64_t task) { body(blocks[task]); });
}

}  // namespace ep_ops
