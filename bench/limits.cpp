// A processor's two physical limits, on torch's threads and in the kernels' own instruction set.
#include "entry.h"

namespace ep_ops {

// Each thread makes `steps` rounds of independent multiply-adds on registers. out = [a result, the operations].
struct MultiplyAdds {
  int64_t steps;
  int64_t in_bf16;  // with bf16 instructions, if the processor has them
  Tensor out;

  void run() const { kHasPairs&& in_bf16 != 0 ? run_as<kHasPairs>() : run_as<false>(); }

  template <bool Pairs>
  void run_as() const {
    constexpr int kChains = 12;  // more than the latency times the units, on any processor
    const int64_t threads = threads_for(1e18);
    std::atomic<float> result{0};
    run_tasks(threads, threads, [&](int64_t task) {
      Vec chains[kChains];
      EP_UNROLL for (int64_t i = 0; i < kChains; ++i) chains[i] = splat(static_cast<float>(i + task));
      for (int64_t step = steps; step > 0; --step) {
        EP_UNROLL for (Vec& chain : chains) chain =
            Pairs ? fma_pairs(splat(0.999F), splat(1e-3F), chain) : fma(chain, splat(0.999F), splat(1e-3F));
      }
      Vec total{};
      EP_UNROLL for (const Vec& chain : chains) total += chain;
      result = sum(total);
    });
    out.as<float>()[0] = result;
    out.as<float>()[1] = static_cast<float>(threads * steps * kChains * kLanes * (Pairs ? 4 : 2));
  }
};

// Sums `memory [pieces, streams, n]`. A task reads the streams of one piece together, `ahead` bytes behind a prefetch.
struct Read {
  Tensor memory;
  int64_t ahead;
  Tensor out;

  void run() const {
    const int64_t streams = memory.size[1], bytes = memory.size[2] * memory.element_size, lead = ahead;
    run_tasks(memory.size[0], threads_for(1e18), [&](int64_t piece) {
      const Matrix rows = memory.expert(piece);
      Bits total{};
      for (int64_t at = 0; at < bytes; at += kCacheLine) {
        for (int64_t stream = 0; stream < streams; ++stream) {
          const char* line = rows.data + stream * rows.row_stride + at;
          if (lead > 0) prefetch(bit_cast<uintptr_t>(line) + lead);
          EP_UNROLL for (size_t i = 0; i < kCacheLine; i += sizeof(Bits)) total += load<Bits>(line + i);
        }
      }
      int32_t all = 0;
      for (int i = 0; i < kLanes; ++i) all += static_cast<int32_t>(total[i]);
      out.as<int32_t>()[piece] = all;
    });
  }
};

}  // namespace ep_ops

EP_KERNEL(multiply_adds, ep_ops::MultiplyAdds)
EP_KERNEL(read_memory, ep_ops::Read)
