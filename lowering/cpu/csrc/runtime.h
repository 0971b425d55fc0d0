// Threads, memory and errors. The first two are torch's own, through its stable C interface.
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
  int32_t (*empty_strided)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, void**);
  int32_t (*from_blob)(void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t, int32_t, int32_t, void**);
  int32_t (*get_data_ptr)(void*, void**);
  int32_t (*delete_tensor)(void*);
  int32_t (*mm_out)(void*, void*, void*);
  int32_t (*dtype_float32)();
  int32_t (*dtype_bfloat16)();
  int32_t (*device_type_cpu)();
};

inline Torch torch;

using TensorHandle = std::unique_ptr<void, int32_t (*)(void*)>;

constexpr int64_t kHugePage = int64_t{1} << 21;

// Advice for memory that is about to be written in full. Filling fresh 4 KiB pages spends two thirds of its time in
// page faults.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const int64_t skipped = round_up(bit_cast<int64_t>(data), kHugePage) - bit_cast<int64_t>(data);
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(static_cast<char*>(data) + skipped, whole, MADV_HUGEPAGE);
#endif
}

// The allocator mostly serves smaller results from memory that it has already touched.
inline void prefer_huge_pages(std::initializer_list<Tensor> results) {
  for (const Tensor& result : results) {
    if (result.bytes() >= 4 * kHugePage) prefer_huge_pages(result.data, result.bytes());
  }
}

// Uninitialized 32-bit elements for one call. They come from torch's allocator, so that its profiler counts them,
// unless they are so few that making a tensor would take longer than filling it.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) {
    static_assert(sizeof(T) == 4);
    if (count <= kFew) {
      few_.reset(new T[count + kCacheLine / 4]);
      data_ = few_.get() + -bit_cast<uintptr_t>(few_.get()) % kCacheLine / 4;
      return;
    }
    const int64_t stride = 1;
    void* handle = nullptr;
    const int32_t failed =
        torch.empty_strided(1, &count, &stride, torch.dtype_float32(), torch.device_type_cpu(), -1, &handle);
    require(failed == 0, Status::kNoMemory);
    tensor_.reset(handle);
    torch.get_data_ptr(handle, &data_);
    prefer_huge_pages(data_, 4 * count);
  }

  T* data() const { return static_cast<T*>(data_); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  static constexpr int64_t kFew = 8192;

  std::unique_ptr<T[]> few_;
  TensorHandle tensor_{nullptr, torch.delete_tensor};
  void* data_ = nullptr;
};

// How many threads `cost` is worth, counted in multiply-adds of vectors. Waking one takes a few microseconds.
inline int64_t threads_for(double cost) {
  constexpr double kLeastForThread = 16384;
  uint32_t threads = 1;
  torch.get_num_threads(&threads);
  return static_cast<int64_t>(std::clamp<double>(cost / kLeastForThread, 1, threads));
}

// Calls of body(0) to body(count - 1), which are worth `threads` threads. No two may write the same element.
struct Tasks {
  int64_t count = 0, threads = 1;
  std::function<void(int64_t)> body;
};

// Runs independent batches of tasks. Whichever thread is free takes the next task, so the long ones should come first.
inline void run_together(const std::vector<Tasks>& batches) {
  struct Queue {
    const std::vector<Tasks>& batches;
    std::atomic<int64_t> next{0};
    std::atomic<Status> status{Status::kOk};
    std::fenv_t mode{};  // the caller's: torch.set_flush_denormal reaches no other thread, and any may take a task
  } queue{batches};
  std::fegetenv(&queue.mode);
  const auto work = [](int64_t /*begin*/, int64_t /*end*/, void* shared) {
    auto& queue = *static_cast<Queue*>(shared);
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&queue.mode);
    try {
      int64_t task = queue.next++, first = 0;
      for (const Tasks& batch : queue.batches) {
        for (; task < first + batch.count; task = queue.next++) batch.body(task - first);
        first += batch.count;
      }
    } catch (Status status) {
      queue.status = status;
    } catch (const std::bad_alloc&) {
      queue.status = Status::kNoMemory;
    }
    std::fesetenv(&own);
  };
  int64_t count = 0, threads = 1;
  for (const Tasks& batch : batches) {
    count += batch.count;
    threads = most(threads, batch.threads);
  }
  if (least(threads, count) <= 1) {
    work(0, 0, &queue);
  } else {
    require(torch.parallel_for(0, least(threads, count), 1, work, &queue) == 0, Status::kTorchFailed);
  }
  require(queue.status == Status::kOk, queue.status);
}

inline void run_tasks(Tasks tasks) {
  if (tasks.count > 0) run_together({std::move(tasks)});
}

// Calls body(first, end) over ranges of rows, for work that is bound by memory. The ranges are long, so that two
// threads seldom wait for the same fresh huge page.
inline void over_rows(int64_t rows, int64_t row_bytes, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t threads = threads_for(static_cast<double>(rows) * static_cast<double>(row_bytes + 64) / 8);
  const int64_t step = most(cdiv(rows, threads == 1 ? 1 : 4 * threads), 1);
  run_tasks({cdiv(rows, step), threads, [&](int64_t task) { body(task * step, least((task + 1) * step, rows)); }});
}

inline void zero_rows(char* data, int64_t rows, int64_t row_bytes) {
  over_rows(rows, row_bytes,
            [&](int64_t first, int64_t end) { std::fill_n(data + first * row_bytes, (end - first) * row_bytes, 0); });
}

}  // namespace ep_ops
