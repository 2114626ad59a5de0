// Choosing and scoring tokens.
#pragma once

#include <utility>
#include <vector>

#include "cpu.h"
#include "sampling_kernels.h"

namespace stoker {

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
  std::vector<uint8_t> mask;            // A bit for each token, from the lowest. Empty: all.
  // A value for each token, or null. They add to the lists, and the caller keeps them alive.
  const float* counts;  // Uses in the output: 0 for a token of the prompt, and -1 for one unseen.
  const float* biases;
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

// With `keep`, each row is left as the sampler saw it in the end.
std::vector<int> sample(Cpu& cpu, Rows logits, const std::vector<const Draw*>& draws, bool keep);
std::vector<Score> score(Cpu& cpu, Rows logits, const std::vector<Ask>& asks, bool normalise);

}  // namespace stoker
