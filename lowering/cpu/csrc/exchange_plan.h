// A plan across ranks: what this rank sends, and the layout of what it receives. meta/exchange.py describes the
// results.
#pragma once

#include "plan.h"

namespace ep_ops {

// One route's term of `digest_ids` in reference/plan.py. The arithmetic wraps.
inline uint64_t digest_term(int64_t rank, int64_t route, int64_t id) {
  uint64_t spread = ((static_cast<uint64_t>(rank) << 32) + 2 * route + 1) * 0x5851F42D4C957F2DULL;
  for (int round = 0; round < 2; ++round) spread *= static_cast<uint64_t>(static_cast<int64_t>(spread) >> 32) | 1U;
  return spread * (static_cast<uint64_t>(id) + 1);
}

// On one thread: whether a route is kept depends on all earlier ones.
struct PlanSends {
  int64_t num_experts, rank, routes_per_rank;
  int64_t tokens_per_rank;  // -1 packs the sends without gaps
  Tensor ids, shifted, send_of_token, token_of_send, report, dropped;

  struct Report {
    int64_t tokens, routes, bad_id, all_tokens;
    uint64_t digest;
  };

  void run() const {
    require(report.size[1] * report.element_size == sizeof(Report), Status::kBadCall);
    const std::vector<Report> reports = keep_routes();
    std::memcpy(report.data, reports.data(), report.bytes());
    place_tokens(reports);
  }

  // Writes `shifted` and `dropped`, and each kept route's destination into `send_of_token`.
  std::vector<Report> keep_routes() const {
    const Matrix choices = ids.matrix();
    const int64_t ranks = report.size[0], top_k = ids.size[1];
    const auto experts = static_cast<int32_t>(cdiv(num_experts, ranks));
    std::vector<Report> reports(ranks);
    std::vector<int64_t> last_token(ranks, -1);
    int64_t lowest = -1, highest = -1, over = 0;
    uint64_t digest = 0;
    for (int64_t token = 0; token < ids.size[0]; ++token) {
      for (int64_t k = 0; k < top_k; ++k) {
        const int64_t id = choices.integer(token, k), route = token * top_k + k;
        lowest = least(lowest, id);
        highest = most(highest, id);
        digest += digest_term(rank, route, id);
        int32_t peer = 0 <= id && id < num_experts ? static_cast<int32_t>(id) / experts : -1;
        if (peer >= 0 && reports[peer].routes >= routes_per_rank) {
          peer = -1;
          ++over;
        }
        shifted.as<int32_t>()[route] = peer < 0 ? 0 : static_cast<int32_t>(id + 1);
        send_of_token.as<int32_t>()[route] = peer;
        if (peer < 0) continue;
        ++reports[peer].routes;
        reports[peer].tokens += static_cast<int64_t>(std::exchange(last_token[peer], token) != token);
      }
    }
    // A bad id must fail on every rank, so it travels in the report instead of failing here.
    const int64_t bad_id = lowest < -1 || highest < num_experts ? lowest : highest;
    for (Report& each : reports) each = {each.tokens, each.routes, bad_id, ids.size[0], digest};
    *dropped.as<int64_t>() = over;
    return reports;
  }

  // Replaces each token's destinations by its sends. Sorting them finds the repeats, and orders the partial sums.
  void place_tokens(const std::vector<Report>& reports) const {
    const int64_t ranks = report.size[0], top_k = ids.size[1];
    std::vector<int64_t> next(ranks + 1);
    for (int64_t peer = 0; peer < ranks; ++peer) {
      next[peer + 1] = next[peer] + (tokens_per_rank < 0 ? reports[peer].tokens : tokens_per_rank);
    }
    const std::vector<int64_t> ends(next.begin() + 1, next.end());
    require(ends.back() <= token_of_send.size[0], Status::kBadCall);
    auto* const sent = token_of_send.as<int32_t>();
    std::fill_n(sent, token_of_send.size[0], -1);
    for (int64_t token = 0; token < ids.size[0]; ++token) {
      int32_t* const sends = send_of_token.as<int32_t>() + token * top_k;
      std::sort(sends, sends + top_k);
      int32_t previous = -1;
      for (int64_t k = 0; k < top_k; ++k) {
        const int32_t peer = std::exchange(sends[k], -1);
        if (std::exchange(previous, peer) == peer || next[peer] == ends[peer]) continue;
        sends[k] = static_cast<int32_t>(next[peer]++);
        sent[sends[k]] = static_cast<int32_t>(token * top_k + k);
      }
    }
  }
};

struct PlanReceived {
  Padding padding;
  int64_t num_experts, rank;
  Tensor ids, source_ends, counts, offsets, row_of_route, route_of_row, recv_counts;

  // The local ids go into `row_of_route`, where the sort reads each one before it writes that route's row.
  void run() const {
    const int64_t ranks = source_ends.size[0], tokens = ids.size[0], top_k = ids.size[1];
    std::vector<int64_t> bounds(ranks + 1);
    for (int64_t source = 0; source < ranks; ++source) {
      bounds[source + 1] = least(source_ends.matrix().integer(source), tokens);
      require(bounds[source] <= bounds[source + 1], Status::kBadIndex);
    }
    run_tasks(ranks, threads_for(static_cast<double>(tokens * top_k)),
              [&](int64_t source) { localize(source, bounds[source], bounds[source + 1]); });
    std::fill_n(row_of_route.as<int32_t>() + bounds[ranks] * top_k, (tokens - bounds[ranks]) * top_k, -1);
    SortRoutes{padding, row_of_route, counts, offsets, row_of_route, route_of_row}.run();
  }

  // Writes the local ids of one source's tokens, and its column of `recv_counts`.
  void localize(int64_t source, int64_t first, int64_t end) const {
    const Matrix choices = ids.matrix();
    const int64_t experts = counts.size[0], top_k = ids.size[1];
    std::vector<int64_t> seen(experts);  // the columns of two threads share cache lines
    for (int64_t token = first; token < end; ++token) {
      for (int64_t k = 0; k < top_k; ++k) {
        const int64_t id = choices.integer(token, k);
        require(-1 <= id && id < num_experts, Status::kBadIndex);
        const int64_t local = id - rank * experts;
        const bool own = 0 <= local && local < experts;
        row_of_route.as<int32_t>()[token * top_k + k] = own ? static_cast<int32_t>(local) : -1;
        if (own) ++seen[local];
      }
    }
    for (int64_t expert = 0; expert < experts; ++expert) {
      recv_counts.as<int64_t>()[expert * source_ends.size[0] + source] = seen[expert];
    }
  }
};

}  // namespace ep_ops
