// out[group] = the sum of the group's rows, which is a bias's gradient.
#pragma once

#include "blocks.h"

namespace ep_ops {

// Row `origin` of the groups is row 0 of `rows`, and of `scales` if there are any.
inline Tasks sum_groups(const Groups& groups, int64_t origin, const Matrix& rows, const float* scales,
                        const Tensor& out) {
  if (!out) return {};
  constexpr int64_t kPiece = 256;  // a long sum loses fewer digits in two levels
  const int64_t width = out.size[1], strips = cdiv(width, kStrip);
  double cost = 0;
  for (const Group& group : groups) cost += static_cast<double>((group.count + 1) * width) / 2;
  const auto body = [=](int64_t task) {
    const Group& group = groups[task / strips];
    const int64_t column = task % strips * kStrip, count = least(kStrip, width - column);
    const int64_t start = group.start - origin, end = start + group.count;
    Vec total[kStrip / kLanes] = {};
    for (int64_t first = start; first < end; first += kPiece) {
      Vec piece[kStrip / kLanes] = {};
      for (int64_t i = first; i < least(first + kPiece, end); ++i) {
        const Row row = rows.row(i, column, count);
        const Vec scale = splat(scales != nullptr ? scales[i] : 1.F);
        for (int64_t j = 0; j < count; j += kLanes) piece[j / kLanes] = fma(row.get(j), scale, piece[j / kLanes]);
      }
      for (int64_t j = 0; j < kStrip / kLanes; ++j) total[j] += piece[j];
    }
    const Row result = out.matrix().row(group.expert, column, count);
    for (int64_t j = 0; j < count; j += kLanes) result.set(j, total[j / kLanes]);
  };
  return {static_cast<int64_t>(groups.size()) * strips, threads_for(cost), body};
}

struct GroupSum {
  Tensor rows, offsets, out;

  void run() const { run_tasks(sum_groups(groups_of(offsets, rows.size[0]), 0, rows.matrix(), nullptr, out)); }
};

}  // namespace ep_ops
