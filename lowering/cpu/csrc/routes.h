// Which rows belong to which expert and to which token. Every index is checked here, before a kernel follows it.
#pragma once

#include "runtime.h"

namespace ep_ops {

// Rows [start, start + count) belong to `expert`.
struct Group {
  int64_t expert, start, count;
};

using Groups = std::vector<Group>;

// Every group that `offsets` describes, the empty ones too.
inline Groups groups_of(const Tensor& offsets, int64_t rows) {
  Groups groups(offsets.size[0]);
  for (int64_t expert = 0, start = 0; expert < offsets.size[0]; ++expert) {
    const int64_t end = offsets.matrix().integer(expert);
    require(start <= end && end <= rows, Status::kBadIndex);
    groups[expert] = {expert, start, end - start};
    start = end;
  }
  return groups;
}

// A kernel's argument: the offsets of its groups and, if they come from a plan, the rest of that plan.
struct Grouping {
  Tensor offsets, counts, route_of_row;
  int64_t rows, tokens, top_k;
};

// A kernel's argument: a matrix with the groups' rows or, if `by_token`, with tokens that are gathered as they are
// read.
struct Rows {
  Tensor values;
  int64_t by_token;
};

// A grouping, read and checked.
struct Routes {
  Groups groups;                // without their padding rows, which no kernel reads
  int64_t used_rows = 0;        // in all of them
  std::vector<int32_t> tokens;  // of each row
  std::vector<float> scales;    // each row's routing weight, or 1 without `topk_weights`

  explicit Routes(const Grouping& given, const Tensor& topk_weights = {})
      : groups(groups_of(given.offsets, given.rows)), tokens(given.rows), scales(given.rows, 1.F) {
    for (Group& group : groups) {
      const int64_t count = given.counts ? given.counts.matrix().integer(group.expert) : group.count;
      require(0 <= count && count <= group.count, Status::kBadIndex);
      group.count = count;
      used_rows += count;
      for (int64_t row = group.start, before = -1; given.route_of_row && row < group.start + count; ++row) {
        const int64_t route = given.route_of_row.matrix().integer(row);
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
