// Each row's k largest keys, best first. Of two equal keys the earlier wins, and a NaN counts as minus infinity.
#pragma once

#include <limits>

#include "runtime.h"

namespace ep_ops {

struct StableTopk {
  Tensor keys, out;

  static constexpr int32_t kTaken = std::numeric_limits<int32_t>::min();

  void run() const {
    const int64_t width = keys.size[1], k = out.size[1];
    require(k <= width, Status::kBadIndex);
    over_rows(keys.size[0], k * width, [&](int64_t first, int64_t end) {
      std::vector<int32_t> ranks(round_up(width, kLanes));
      for (int64_t i = first; i < end; ++i) {
        const Row row = keys.matrix().row(i, 0, width);
        for (int64_t j = 0; j < width; j += kLanes) store(&ranks[j], ordered(row.get(j)));
        std::fill(ranks.begin() + width, ranks.end(), kTaken);
        for (int64_t j = 0; j < k; ++j) ranks[out.as<int64_t>()[i * k + j] = first_largest(ranks)] = kTaken;
      }
    });
  }

  // Integers that compare as the keys do, all above kTaken.
  static Ints ordered(Vec keys) {
    const auto bits = bit_cast<Ints>(keys), size = bits & 0x7fffffff;
    return size > 0x7f800000 ? Ints{} - 0x7f800000 : bits < 0 ? -size : size;
  }

  static int64_t first_largest(const std::vector<int32_t>& ranks) {
    Ints largest = Ints{} + kTaken, start{};
    for (size_t j = 0; j < ranks.size(); j += kLanes) {
      const auto next = load<Ints>(&ranks[j]);
      start = next > largest ? Ints{} + static_cast<int32_t>(j) : start;
      largest = next > largest ? next : largest;
    }
    int64_t best = std::numeric_limits<int64_t>::min();  // a rank, and below it the complement of its place
    EP_UNROLL for (int i = 0; i < kLanes; ++i) best =
        most(best, largest[i] * (int64_t{1} << 32) + ~uint32_t(start[i] + i));
    return ~static_cast<uint32_t>(best);
  }
};

}  // namespace ep_ops
