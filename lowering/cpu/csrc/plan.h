// Where each route's row lies: a stable counting sort by expert, and the same layout for rows that are already grouped.
#pragma once

#include <numeric>
#include <utility>

#include "blocks.h"

namespace ep_ops {

struct Padding {
  int64_t align, pad_empty;

  int64_t rows_for(int64_t count) const { return round_up(pad_empty != 0 ? most(count, 1) : count, align); }
};

struct SortRoutes {
  Padding padding;
  Tensor ids, counts, offsets, row_of_route, route_of_row;

  // Each thread counts a chunk of the tokens, and later places it. The table of counts is never larger than the routes.
  void run() const {
    const int64_t experts = counts.size[0], routes = ids.size[0] * ids.size[1];
    const int64_t chunks = least(threads_for(static_cast<double>(routes) * 2), routes / most(experts, 1) + 1);
    std::vector<int32_t> table(chunks * experts);
    run_tasks(chunks, chunks, [&](int64_t chunk) {
      int32_t* seen = table.data() + chunk * experts;
      each_route(chunk, chunks, [&](int64_t /*route*/, int64_t expert) {
        if (expert >= 0) ++seen[expert];
      });
    });
    lay_out(table, chunks);
    auto* const rows = row_of_route.as<int32_t>();
    auto* const sorted = route_of_row.as<int32_t>();
    run_tasks(chunks, chunks, [&](int64_t chunk) {
      int32_t* next = table.data() + chunk * experts;
      each_route(chunk, chunks, [&](int64_t route, int64_t expert) {
        rows[route] = expert < 0 ? -1 : next[expert]++;
        if (expert >= 0) sorted[rows[route]] = static_cast<int32_t>(route);
      });
    });
  }

  template <class Body>
  void each_route(int64_t chunk, int64_t chunks, Body body) const {
    const Matrix choices = ids.matrix();
    const int64_t top_k = ids.size[1], experts = counts.size[0], end = cut(ids.size[0], 1, chunks, chunk + 1);
    for (int64_t token = cut(ids.size[0], 1, chunks, chunk); token < end; ++token) {
      for (int64_t k = 0; k < top_k; ++k) {
        const int64_t expert = choices.integer(token, k);
        require(-1 <= expert && expert < experts, Status::kBadIndex);
        body(token * top_k + k, expert);
      }
    }
  }

  // Turns each count into its chunk's first row, and marks the padding.
  void lay_out(std::vector<int32_t>& table, int64_t chunks) const {
    const int64_t experts = counts.size[0], rows = route_of_row.size[0];
    auto* const sorted = route_of_row.as<int32_t>();
    int64_t start = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t count = 0;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        count += std::exchange(table[chunk * experts + expert], static_cast<int32_t>(start + count));
      }
      const int64_t end = start + padding.rows_for(count);
      require(end <= rows, Status::kBadIndex);
      std::fill(sorted + start + count, sorted + end, -1);
      counts.as<int64_t>()[expert] = count;
      offsets.as<int32_t>()[expert] = static_cast<int32_t>(end);
      start = end;
    }
    std::fill(sorted + start, sorted + rows, -1);
  }
};

struct IndexPadding {
  Padding padding;
  Tensor offsets, padded_offsets, padded_of_row, row_of_padded;

  void run() const {
    auto* const forth = padded_of_row.as<int32_t>();
    auto* const back = row_of_padded.as<int32_t>();
    std::fill_n(forth, padded_of_row.size[0], -1);
    std::fill_n(back, row_of_padded.size[0], -1);
    const Routes routes({offsets, {}, {}, 0, 0, padded_of_row.size[0]});
    int64_t start = 0;
    for (const Group& group : routes.groups) {
      const int64_t end = start + padding.rows_for(group.count);
      require(end <= row_of_padded.size[0], Status::kBadIndex);
      std::iota(forth + group.start, forth + group.start + group.count, static_cast<int32_t>(start));
      std::iota(back + start, back + start + group.count, static_cast<int32_t>(group.start));
      padded_offsets.as<int32_t>()[group.expert] = static_cast<int32_t>(end);
      start = end;
    }
  }
};

}  // namespace ep_ops
