// Threads, memory and errors. The first two are torch's own, through its stable C interface.
#pragma once

#include <atomic>
#include <memory>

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

// Uninitialized 32-bit elements for one call, from torch's allocator, so that its profiler counts them.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) {
    static_assert(sizeof(T) == 4);
    if (count == 0) return;
    const int64_t stride = 1;
    void* handle = nullptr;
    const int32_t failed =
        torch.empty_strided(1, &count, &stride, torch.dtype_float32(), torch.device_type_cpu(), -1, &handle);
    require(failed == 0, Status::kNoMemory);
    tensor_.reset(handle);
    torch.get_data_ptr(handle, &data_);
  }

  T* data() const { return static_cast<T*>(data_); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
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

struct TaskQueue {
  int64_t count;
  const void* body;
  void (*call)(const void*, int64_t);
  std::atomic<int64_t> next{0};
  std::atomic<Status> status{Status::kOk};

  static void work(int64_t /*begin*/, int64_t /*end*/, void* self) {
    auto& queue = *static_cast<TaskQueue*>(self);
    try {
      for (int64_t task = queue.next++; task < queue.count; task = queue.next++) queue.call(queue.body, task);
    } catch (Status status) {
      queue.status = status;
    } catch (const std::bad_alloc&) {
      queue.status = Status::kNoMemory;
    }
  }

  void run(int64_t threads) {
    if (least(threads, count) <= 1) {
      work(0, 0, this);
    } else {
      require(torch.parallel_for(0, least(threads, count), 1, work, this) == 0, Status::kTorchFailed);
    }
    require(status == Status::kOk, status);
  }
};

// Calls body(task) for each task. Whichever thread is free takes the next one, so no two may write the same element.
template <class Body>
void run_tasks(int64_t count, int64_t threads, const Body& body) {
  TaskQueue{count, &body, [](const void* self, int64_t task) { (*static_cast<const Body*>(self))(task); }}.run(threads);
}

// Calls body(first, end) over ranges of rows, for work that is bound by memory. The ranges are long, so that two
// threads seldom wait for the same fresh huge page.
template <class Body>
void over_rows(int64_t rows, int64_t row_bytes, const Body& body) {
  const int64_t threads = threads_for(static_cast<double>(rows) * static_cast<double>(row_bytes + 64) / 8);
  const int64_t step = most(cdiv(rows, threads == 1 ? 1 : 4 * threads), 1);
  run_tasks(cdiv(rows, step), threads, [&](int64_t task) { body(task * step, least((task + 1) * step, rows)); });
}

}  // namespace ep_ops
