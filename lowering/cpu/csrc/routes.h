// Which rows belong to which expert and to which token. Every index is checked here, before a kernel follows it.
#pragma once

#include "runtime.h"

namespace ep_ops {

// Rows [start, start + count) belong to `expert`.
struct Group {
  int64_t expert, start, count;
};

using Groups = std::vector<Group>;

// A kernel's argument: the offsets of its groups and, if they come from a plan, the rest of that plan.
struct Grouping {
  Tensor offsets, counts, route_of_row;
  int64_t tokens, top_k, rows;
};

// A kernel's argument: a matrix with the groups' rows or, if `by_token`, with tokens that are gathered as they are
// read.
struct Rows {
  Tensor values;
  int64_t by_token;
};

// A grouping, read and checked.
struct Routes {
  Groups groups;                // the empty ones too, without their padding rows, which no kernel reads
  int64_t used_rows = 0;        // in all of them
  std::vector<int32_t> tokens;  // of each row
  std::vector<float> scales;    // each row's routing weight, or 1 without `topk_weights`

  explicit Routes(const Grouping& given, const Tensor& topk_weights = {})
      : groups(given.offsets.size[0]), tokens(given.rows), scales(given.rows, 1.F) {
    const Matrix routes = given.route_of_row.matrix();
    for (int64_t expert = 0, start = 0, end = 0; expert < given.offsets.size[0]; ++expert, start = end) {
      end = given.offsets.matrix().integer(expert);
      require(start <= end && end <= given.rows, Status::kBadIndex);
      const int64_t count = given.counts ? given.counts.matrix().integer(expert) : end - start;
      require(0 <= count && count <= end - start, Status::kBadIndex);
      groups[expert] = {expert, start, count};
      used_rows += count;
      for (int64_t row = start, before = -1; routes && row < start + count; ++row) {
        const int64_t route = routes.integer(row);
        // Within a group the routes must ascend, because `rows_before` searches them.
        require(before < route && route < given.tokens * given.top_k, Status::kBadIndex);
        tokens[row] = static_cast<int32_t>(route / given.top_k);
        if (topk_weights) scales[row] = topk_weights.matrix().scalar(tokens[row], route % given.top_k);
        before = route;
      }
    }
  }

  Matrix matrix(const Rows& rows) const {
    return rows.values.matrix().gathered(rows.by_token != 0 ? tokens.data() : nullptr);
  }

  // How many of a group's rows belong to tokens before `token`.
  int64_t rows_before(const Group& group, int64_t token) const {
    const int32_t* first = tokens.data() + group.start;
    return std::lower_bound(first, first + group.count, token) - first;
  }
};

}  // namespace ep_ops
