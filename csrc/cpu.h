// The operations that Python calls. Each splits its work among the pool's threads.
#pragma once

#include <algorithm>
#include <utility>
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

// Which rows of a step belong to which sequence, and where each sequence's keys lie.
struct Sequences {
  int count;
  const int32_t* starts;  // count + 1 of them.
  const int32_t* positions;
  const int32_t* slots;
  const int32_t* blocks;
  const int32_t* block_starts;
};

// How to choose one token.
struct Draw {
  float temperature, min_p, top_p;
  int top_k;  // 0: all.
  uint64_t seed;
  int position;
  std::vector<int32_t> allowed;  // Empty: all.
  std::vector<int32_t> banned;
  std::vector<std::pair<int32_t, float>> bias;
  float repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<int32_t> prompt, output;  // Only penalties read these.
};

// What `sample` gives in place of a token.
constexpr int kNotFinite = -1, kAllMasked = -2;

struct Ask {
  int row, token, alternatives;
  std::vector<int32_t> named;  // If any, these are the alternatives.
};

struct Score {
  float value;
  int rank;
  std::vector<int32_t> top_ids;
  std::vector<float> top_values;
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

class Cpu {
 public:
  Cpu(const Kernels& kernels, int threads, int64_t* counter)
      : kernels_(kernels), pool_(threads, counter), scratch_(threads) {}

  void pack(const void* rows, Dtype type, int first, int count, const Matrix& into);
  void embed(const Matrix& table, const int32_t* ids, Rows out);
  void linear(Rows x, const Matrix& weight, const float* bias, float* out);

  void attention(const Attention& job, Rows keys, Rows values, const Sequences& sequences);

  // Each run of `width` values in a row is normalised by itself.
  void rms_norm(Rows x, const float* gain, int width, float eps, Rows out);
  void silu_mul(Rows gate_up, Rows out);
  void add(Rows a, Rows b, Rows out);
  void take(Rows x, const int32_t* rows, Rows out);
  // A row of angles is its cosines, then its sines.
  void angles(const int32_t* positions, const float* frequencies, float scale, Rows out);
  void rotate(Rows x, int head_dim, Rows angles, bool interleaved);

  // With `keep`, each row is left as the sampler saw it in the end.
  std::vector<int> sample(Rows logits, const std::vector<const Draw*>& draws, bool keep);
  std::vector<Score> score(Rows logits, const std::vector<Ask>& asks, bool normalise);

 private:
  // Runs `body(row)`, in tasks large enough to be worth another thread's while.
  template <class Body>
  void each_row(int rows, int values_in_row, const Body& body) {
    constexpr int kTaskValues = 8192;
    const int step = ceil_div(kTaskValues, std::max(1, values_in_row));
    pool_.run(ceil_div(rows, step), [&](int task, int) {
      for (int row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
    });
  }

  const Kernels& kernels_;
  Pool pool_;
  Scratch shared_;
  std::vector<Scratch> scratch_;  // One for each thread.
};

}  // namespace stoker
