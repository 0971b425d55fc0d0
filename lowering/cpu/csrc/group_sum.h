// out[group] = the sum of the group's rows, which is a bias's gradient.
#pragma once

#include "blocks.h"

namespace ep_ops {

struct GroupSum {
  Grouping grouping;
  Rows rows;
  Tensor topk_weights;  // if present, each row is scaled by its routing weight
  Tensor out;

  void run() const {
    const Routes routes(grouping, topk_weights);
    const int64_t strips = cdiv(out.size[1], kStrip), groups = grouping.offsets.size[0];
    const double cost = static_cast<double>((routes.used_rows + groups) * out.size[1]) / 2;
    run_tasks(groups * strips, threads_for(cost),
              [&](int64_t task) { sum_strip(routes, routes.groups[task / strips], task % strips * kStrip); });
  }

  void sum_strip(const Routes& routes, const Group& group, int64_t column) const {
    constexpr int64_t kPiece = 256;  // a long sum loses fewer digits in two levels
    const int64_t count = least(kStrip, out.size[1] - column), end = group.start + group.count;
    const Matrix source = routes.matrix(rows);
    Vec total[kStrip / kLanes] = {};
    for (int64_t first = group.start; first < end; first += kPiece) {
      Vec piece[kStrip / kLanes] = {};
      for (int64_t i = first; i < least(first + kPiece, end); ++i) {
        const Row row = source.row(i, column, count);
        const Vec scale = splat(routes.scales[i]);
        for (int64_t j = 0; j < count; j += kLanes) piece[j / kLanes] = fma(row.get(j), scale, piece[j / kLanes]);
      }
      for (int64_t j = 0; j < kStrip / kLanes; ++j) total[j] += piece[j];
    }
    const Row result = out.matrix().row(group.expert, column, count);
    for (int64_t j = 0; j < count; j += kLanes) result.set(j, total[j / kLanes]);
  }
};

}  // namespace ep_ops
