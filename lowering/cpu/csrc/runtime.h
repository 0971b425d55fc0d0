// Threads, huge pages and errors. The threads are torch's own, through its stable C interface.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cfenv>
#include <functional>
#include <memory>
#include <vector>

#include "tensor.h"

namespace ep_ops {

// What a kernel returns, and what it throws inside. In the order of library.py.
enum class Status : int32_t { kOk, kBadIndex, kNoMemory, kTorchFailed, kBadCall };

inline void require(bool condition, Status otherwise) {
  if (!condition) throw otherwise;
}

// library.py fills this in, so that nothing here includes or links against torch.
struct Torch {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*get_num_threads)(uint32_t*);
  int32_t (*from_blob)(void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t, void**);
  int32_t (*delete_tensor)(void*);
  int32_t (*mm_out)(void*, void*, void*);
  int32_t (*dtype_bfloat16)();
  int32_t (*device_type_cpu)();
};

inline Torch torch;

constexpr int64_t kHugePage = int64_t{1} << 21;

// Advice for memory that is about to be written in full. Filling fresh 4 KiB pages spends two thirds of its time in
// page faults. The matrices between the layer's GEMMs get it at any size, because they are then read across rows.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const int64_t skipped = round_up(bit_cast<int64_t>(data), kHugePage) - bit_cast<int64_t>(data);
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(static_cast<char*>(data) + skipped, whole, MADV_HUGEPAGE);
#endif
}

// The allocator mostly serves smaller results from memory that it has already touched, so those get no advice.
inline void prefer_huge_pages(const Tensor& result) {
  if (result.bytes() >= 4 * kHugePage) prefer_huge_pages(result.data, result.bytes());
}

struct PreferHugePages {
  Tensor result;

  void run() const { prefer_huge_pages(result); }
};

// How many threads `cost` is worth, counted in multiply-adds of vectors. Waking one takes a few microseconds.
inline int64_t threads_for(double cost) {
  constexpr double kLeastForThread = 16384;
  uint32_t threads = 1;
  torch.get_num_threads(&threads);
  return static_cast<int64_t>(std::clamp<double>(cost / kLeastForThread, 1, threads));
}

// Calls body(0) to body(count - 1) on up to `threads` threads. No two tasks may write the same element. Whichever
// thread is free takes the next task, so the long ones should come first.
inline void run_tasks(int64_t count, int64_t threads, const std::function<void(int64_t)>& body) {
  if (least(threads, count) <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  struct Queue {
    int64_t count;
    const std::function<void(int64_t)>& body;
    std::atomic<int64_t> next{0};
    std::atomic<Status> status{Status::kOk};
    std::fenv_t mode{};  // the caller's: torch.set_flush_denormal reaches no other thread, and any may take a task
  } queue{count, body};
  std::fegetenv(&queue.mode);
  const auto work = [](int64_t /*begin*/, int64_t /*end*/, void* shared) {
    auto& queue = *static_cast<Queue*>(shared);
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&queue.mode);
    try {
      for (int64_t task = queue.next++; task < queue.count; task = queue.next++) queue.body(task);
    } catch (Status status) {
      queue.status = status;
    } catch (const std::bad_alloc&) {
      queue.status = Status::kNoMemory;
    }
    std::fesetenv(&own);
  };
  require(torch.parallel_for(0, least(threads, count), 1, work, &queue) == 0, Status::kTorchFailed);
  require(queue.status == Status::kOk, queue.status);
}

// Calls body(first, end) over ranges of rows, for work that is bound by memory. A thread takes one range, as in
// torch's own loops, so it finds its rows in its cache, and two threads seldom wait for the same fresh huge page.
inline void over_rows(int64_t rows, int64_t row_bytes, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t threads = threads_for(static_cast<double>(rows) * static_cast<double>(row_bytes + 64) / 8);
  const int64_t step = most(cdiv(rows, threads), 1);
  run_tasks(cdiv(rows, step), threads, [&](int64_t task) { body(task * step, least((task + 1) * step, rows)); });
}

inline void zero_rows(char* data, int64_t rows, int64_t row_bytes) {
  over_rows(rows, row_bytes,
            [&](int64_t first, int64_t end) { std::fill_n(data + first * row_bytes, (end - first) * row_bytes, 0); });
}

}  // namespace ep_ops
