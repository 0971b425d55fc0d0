// One block of a GEMM, as a task describes it, and the memory in which a thread computes it.
#pragma once

#include <cstdlib>

#include "runtime.h"
#include "weight.h"

namespace ep_ops {

constexpr int kPanel = kTileVectors * kLanes;  // the columns of a tile
constexpr int kRun = 64;                       // adjacent columns that are fetched together
constexpr int kStrip = 2 * kRun;               // the columns that an epilogue gets at once
constexpr int kLineWords = kCacheLine / 4;

static_assert(kRun % kPanel == 0 && kBlockColumns % kStrip == 0 && kBlockRows % (2 * kTileRows) == 0);

enum class Method {
  kTiles,    // in fp32
  kPairs,    // with bf16 instructions
  kFewRows,  // bound by reading the weight
  kTorch,    // by torch's own GEMM
};

// A second term of a product, of little depth: its own rows [rows, rank] times the same lines of `b`.
struct Update {
  Matrix rows;
  Operand b;
  int64_t rank = 0;
};

// `rows` lines of a times lines [first, first + count) of b. The sums reach the epilogue in strips of two runs. With
// `partner`, a strip's second run lies that many columns after its first, as up lies after gate; otherwise it follows.
struct Product {
  Operand a, b;
  int64_t rows, depth, first, count;
  Method method;
  int64_t partner = 0;
  Update update{};

  int64_t strip_step() const { return partner != 0 ? kRun : kStrip; }
  int64_t strips() const { return cdiv(count, strip_step()); }
  int64_t runs() const { return partner != 0 ? 2 * strips() : cdiv(count, kRun); }
  int64_t offset(int64_t run) const { return (partner != 0 ? run / 2 : run) * kRun; }
  int64_t column(int64_t run) const { return first + offset(run) + run % 2 * partner; }
  int64_t width(int64_t run) const { return least(kRun, count - offset(run)); }
};

// Addresses to prefetch, a few at a time, behind the multiply-adds. An entry stands for two cache lines.
class Prefetches {
 public:
  static constexpr int64_t kCapacity = 4096, kEntryBytes = 2 * int64_t{kCacheLine};

  void clear() { size_ = 0; }
  int64_t size() const { return size_; }
  const uintptr_t* data() const { return entries_; }

  void add(const Matrix& matrix, int64_t rows, int64_t columns) {
    if (matrix && matrix.dense()) add_bytes(matrix, rows, columns * matrix.column_stride);
  }

  void add(const Operand& operand, int64_t lines, int64_t depth) {
    const int64_t rows = operand.by_depth ? depth : lines, columns = operand.by_depth ? lines : depth;
    const Packed& weight = operand.packed;
    if (!weight) return add(operand.matrix, rows, columns);
    const Matrix scales = weight.all->scale.expert(weight.expert).from(weight.block_row(0), weight.block_column(0));
    const int64_t down = weight.block_row(rows - 1) - weight.block_row(0) + 1;
    scales.row_stride < kEntryBytes ? add_bytes(scales, 1, down * scales.row_stride) : add_bytes(scales, down, 1);
    add_bytes({weight.bytes(0), Dtype::kU8, weight.row_stride(), 1}, rows, weight.bytes_for(columns));
  }

 private:
  // `source` is a copy, which the stores cannot alias.
  void add_bytes(Matrix source, int64_t rows, int64_t bytes) {
    const int64_t each = cdiv(bytes, kEntryBytes);
    uintptr_t* entry = entries_ + size_;
    for (int64_t i = 0, end = least(rows, (kCapacity - size_) / most(each, 1)); i < end; ++i) {
      const auto start = bit_cast<uintptr_t>(source.at(i, 0));
      for (int64_t j = 0; j < each; ++j) *entry++ = start + j * kEntryBytes;
    }
    size_ = entry - entries_;
  }

  uintptr_t entries_[kCapacity + 1] = {};
  int64_t size_ = 0;
};

// What becomes of a GEMM's sums.
class Epilogue {
 public:
  // `sums` is [rows, kStrip]. It holds `count` columns from `column` on and, from kRun on, any partners of theirs.
  virtual void finish(const float* sums, int64_t rows, int64_t column, int64_t count) const = 0;
  // Names the memory that the same call of finish will touch.
  virtual void announce(Prefetches& list, int64_t rows, int64_t column, int64_t count) const = 0;

 protected:
  ~Epilogue() = default;
};

// One huge page for each thread, whatever the sizes. A thread keeps it, which spares each call its page faults.
struct Workspace {
  static constexpr int64_t kRowStride = kBlockDepth + kLineWords;  // a power of two would crowd a few cache sets
  static constexpr int64_t kRowWords = kBlockRows * kRowStride, kStripWords = int64_t{kBlockRows} * kStrip;
  static constexpr int64_t kWidenedWords = 32768;

  alignas(kCacheLine) float rows[kRowWords];
  alignas(kCacheLine) float panel[kBlockDepth * kPanel];
  alignas(kCacheLine) float sums[kBlockColumns / kStrip * kStripWords];
  alignas(kCacheLine) float widened[kWidenedWords];  // a piece of a packed weight, or its scales
  Prefetches prefetches;

  float* run_sums(int64_t run) { return sums + run / 2 * kStripWords + run % 2 * kRun; }

  static Workspace& of_thread() {
    thread_local const std::unique_ptr<Workspace, void (*)(void*)> workspace{allocate(), std::free};
    return *workspace;
  }

  // In one huge page, it spreads evenly over the cache's sets.
  static Workspace* allocate() {
    static_assert(sizeof(Workspace) <= kHugePage);
    void* page = std::aligned_alloc(kHugePage, kHugePage);
    require(page != nullptr, Status::kNoMemory);
    prefer_huge_pages(page, kHugePage);
    return new (page) Workspace();
  }
};

}  // namespace ep_ops
