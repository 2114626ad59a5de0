// What every CPU operation receives: the kernel tables, the thread pool and scratch memory.
#pragma once

#include <algorithm>
#include <vector>

#include "isa.h"
#include "kernels.h"
#include "thread_pool.h"

namespace stoker {

// A non-owning view of a row-major float matrix. `stride` is in floats.
struct MatrixView {
  float* data;
  int rows, width;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// Temporary memory, aligned for any vector. It grows to the largest size requested.
class ScratchBuffer {
 public:
  float* floats(size_t count) {
    const size_t lines = count / kPanel + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return lines_.data()->values;
  }

 private:
  struct alignas(64) Line {
    float values[kPanel];
  };
  std::vector<Line> lines_;
};

struct CpuContext {
  CpuContext(const Kernels& kernels, int threads, int64_t* heartbeat_counter)
      : kernels(kernels), pool(threads, heartbeat_counter), thread_scratch(threads) {}

  // Runs `body(row)` for each row in parallel. `cost_per_row` is the approximate number of values
  // that a row touches, and keeps each task large enough to repay handing it to another thread.
  template <class Body>
  void for_each_row(int rows, int cost_per_row, const Body& body) {
    constexpr int kTaskValues = 8192;
    const int rows_per_task = ceil_div(kTaskValues, std::max(1, cost_per_row));
    pool.run(ceil_div(rows, rows_per_task), [&](int task, int) {
      for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task);
           ++row) {
        body(row);
      }
    });
  }

  const Kernels kernels;
  const bool reads_in_order = processor_reads_in_order();
  ThreadPool pool;
  ScratchBuffer shared_scratch;
  std::vector<ScratchBuffer> thread_scratch;  // One for each thread.
};

}  // namespace stoker
