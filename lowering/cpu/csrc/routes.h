// A plan as the fused layer reads it: checked, and cut into waves.
#pragma once

#include "blocks.h"

namespace ep_ops {

// Consecutive experts that are computed together. What lies between the layer's GEMMs exists for one wave at a time.
struct Wave {
  Groups groups;
  int64_t start = 0, rows = 0;  // padding inside the wave counts
};

class Routes {
 public:
  // `row_words` is what a wave keeps for each row.
  Routes(const Tensor& topk_weights, const Tensor& counts, const Tensor& offsets, const Tensor& route_of_row,
         int64_t row_words)
      : groups(groups_of(offsets, route_of_row.size[0])), tokens(route_of_row.size[0]), scales(route_of_row.size[0]) {
    for (Group& group : groups) {
      const int64_t count = counts.matrix().integer(group.expert);
      require(0 <= count && count <= group.count, Status::kBadIndex);
      group.count = count;
    }
    over_rows(route_of_row.size[0], 0,
              [&](int64_t first, int64_t end) { read(topk_weights, route_of_row, first, end); });
    cut_into_waves(row_words);
  }

  Groups groups;  // their real rows
  std::vector<Wave> waves;
  int64_t most_rows = 0;   // of a wave
  Buffer<int32_t> tokens;  // of each real row
  Buffer<float> scales;    // its routing weight

 private:
  // Within a group the routes must ascend, because threads divide the tokens by searching them.
  void read(const Tensor& topk_weights, const Tensor& route_of_row, int64_t first, int64_t end) const {
    const Matrix routes = route_of_row.matrix(), table = topk_weights.matrix();
    const int64_t top_k = topk_weights.size[1];
    for (const Group& group : groups) {
      for (int64_t row = most(group.start, first); row < least(group.start + group.count, end); ++row) {
        const int64_t route = routes.integer(row), before = row == group.start ? -1 : routes.integer(row - 1);
        require(before < route && 0 <= route && route < topk_weights.size[0] * top_k, Status::kBadIndex);
        tokens[row] = static_cast<int32_t>(route / top_k);
        scales[row] = table.scalar(tokens[row], route - tokens[row] * top_k);
      }
    }
  }

  // Threads wait for each other a few times a wave, and its memory is fresh for the first wave only. An expert is never
  // split, so that its weights' gradients are written once.
  void cut_into_waves(int64_t row_words) {
    constexpr int64_t kWaveWords = int64_t{1} << 22, kRowsPerThread = 128;
    const int64_t limit = most(kWaveWords / most(row_words, 1), kRowsPerThread * threads_for(1e18));
    for (const Group& group : groups) {
      const int64_t end = group.start + group.count;
      if (waves.empty() || (group.count > 0 && end - waves.back().start > limit)) waves.push_back({{}, group.start});
      Wave& wave = waves.back();
      wave.groups.push_back(group);
      if (group.count > 0) wave.rows = end - wave.start;
      most_rows = most(most_rows, wave.rows);
    }
  }
};

}  // namespace ep_ops
