// The one-sided transport's movers, which reach the peers' buffers by address.
#pragma once

#include "rows.h"

namespace ep_ops {

// The sends from firsts[r] up to firsts[r + 1] lie `pitch` bytes apart, from addresses[r] + column on.
struct Peers {
  const int64_t* table;  // firsts, and then addresses
  int64_t ranks, pitch, column;

  int64_t sends() const { return table[ranks]; }

  char* row(int64_t send) const {
    require(send < sends(), Status::kBadIndex);
    const int64_t peer = std::upper_bound(table, table + ranks, send) - table - 1;
    return bit_cast<char*>(table[ranks + 1 + peer]) + (send - table[peer]) * pitch + column;
  }
};

// Copies each send's token. An unused send's row is not touched.
struct PeerPut {
  Peers peers;
  Tensor x, token_of_send;
  int64_t top_k;

  void run() const {
    const int64_t row_bytes = x.size[1] * x.element_size;
    require(peers.sends() <= token_of_send.size[0], Status::kBadIndex);
    over_rows(peers.sends(), row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t send = first; send < end; ++send) {
        const int64_t route = token_of_send.matrix().integer(send);
        require(route < x.size[0] * top_k, Status::kBadIndex);
        if (route >= 0) std::memcpy(peers.row(send), x.matrix().at(route / top_k, 0), row_bytes);
      }
    });
  }
};

// Adds each token's sends as GatherSum does. With one column of sends it copies them, in any dtype.
struct PeerGet {
  Peers peers;
  Tensor send_of_token, out;

  void run() const {
    prefer_huge_pages(out);
    const int64_t top_k = send_of_token.size[1], row_bytes = out.size[1] * out.element_size;
    over_rows(out.size[0], top_k * row_bytes, [&](int64_t first, int64_t end) {
      std::vector<GatherSum::Term> terms;
      for (int64_t token = first; token < end; ++token) {
        terms.clear();
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t send = send_of_token.matrix().integer(token, choice);
          if (send >= 0) terms.push_back({peers.row(send), 1.F});
        }
        if (terms.empty()) {
          std::memset(out.matrix().at(token, 0), 0, row_bytes);
        } else if (top_k == 1) {
          std::memcpy(out.matrix().at(token, 0), terms[0].row, row_bytes);
        } else {
          require(out.dtype <= Dtype::kF16, Status::kBadCall);
          const Row result = out.matrix().row(token, 0, out.size[1]);
          with_dtype(out.dtype, [&](auto dtype) { GatherSum::add<dtype>(terms, result); });
        }
      }
    });
  }
};

}  // namespace ep_ops
