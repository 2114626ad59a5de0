// What every operation works with: the kernels, the threads and their scratch memory.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace stoker {

// Rows of floats. Within a row, `width` values are contiguous.
struct Rows {
  float* data;
  int count, width;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// Memory that grows to the largest size asked of it, aligned for any vector.
class Scratch {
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

struct Cpu {
  Cpu(const Kernels& kernels, int threads, int64_t* counter)
      : kernels(kernels), pool(threads, counter), scratch(threads) {}

  // Runs `body(row)`, in tasks large enough to be worth another thread's while.
  template <class Body>
  void each_row(int rows, int values_in_row, const Body& body) {
    constexpr int kTaskValues = 8192;
    const int step = ceil_div(kTaskValues, std::max(1, values_in_row));
    pool.run(ceil_div(rows, step), [&](int task, int) {
      for (int row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
    });
  }

  const Kernels kernels;
  Pool pool;
  Scratch shared;
  std::vector<Scratch> scratch;  // One for each thread.
};

}  // namespace stoker
