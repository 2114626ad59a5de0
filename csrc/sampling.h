// The sampler, and logprobs.
#pragma once

#include <utility>
#include <vector>

#include "cpu_context.h"
#include "sampling_kernels.h"

namespace stoker {

// The parameters for sampling one token. See SamplingMetadata in ops/interface/sampling.py.
struct SamplingMetadata {
  float temperature, min_p, top_p;
  int top_k;  // 0: all.
  uint64_t seed;
  int position;
  std::vector<int32_t> allowed_token_ids;  // Empty: all.
  std::vector<int32_t> banned_token_ids;
  std::vector<std::pair<int32_t, float>> logit_bias;
  float repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<int32_t> prompt_token_ids, output_token_ids;  // Only penalties read these.
  std::vector<uint8_t> grammar_bitmask;  // A bit for each token, lowest first. Empty: all.
  // A float for each token id, or null. They apply in addition to the lists above, and the caller
  // keeps them alive.
  const float* count_table;  // Occurrences in the output: 0 for a prompt token, and -1 if unseen.
  const float* bias_table;
};

// What `sample` returns in place of a token id.
constexpr int kNotFinite = -1, kAllMasked = -2;

// Asks for one token's logprob in one row, with that row's `num_logprobs` most likely tokens.
struct LogprobRequest {
  int row, token_id, num_logprobs;
  std::vector<int32_t> logprob_token_ids;  // If not empty, reported in place of the most likely.
};

struct Logprobs {
  float value;
  int rank;
  std::vector<int32_t> top_ids;
  std::vector<float> top_values;
};

// With `keep_processed`, each row is overwritten with its processed logits.
std::vector<int> sample(CpuContext& ctx, MatrixView logits,
                        const std::vector<const SamplingMetadata*>& metadata, bool keep_processed);
std::vector<Logprobs> compute_logprobs(CpuContext& ctx, MatrixView logits,
                                       const std::vector<LogprobRequest>& requests, bool normalize);

}  // namespace stoker
