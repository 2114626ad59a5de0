// The sampler, and logprobs, without sorting the vocabulary. Ties go to the lowest token id.
#include "sampling.h"

#include <cfloat>
#include <cmath>
#include <cstring>

#include "scalar.h"

namespace stoker {
namespace {

struct Candidate {
  float logit;
  int32_t id;

  bool operator<(const Candidate& other) const {  // The more likely comes first.
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

using Candidates = std::vector<Candidate>;

// The k most likely tokens, unordered. Few logits pass the running threshold, so this is one scan.
Candidates top_k_candidates(const float* logits, int count, int k) {
  Candidates kept;
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end());
    kept.resize(k);
    return kept.back().logit;
  };
  float threshold = NAN;  // Lets everything pass.
  constexpr int kRun = 64;
  for (int first = 0; first < count && k > 0; first += kRun) {
    const int stop = std::min(count, first + kRun);
    // Most runs have no candidate, which a loop with no branch finds in vectors.
    int num_below = 0;
    for (int id = first; id < stop; ++id) num_below += logits[id] <= threshold;
    if (num_below == stop - first) continue;
    for (int id = first; id < stop; ++id) {
      if (logits[id] <= threshold) continue;
      kept.push_back({logits[id], id});
      if (int(kept.size()) == 2 * k + 64) threshold = trim();
    }
  }
  if (int(kept.size()) > k) trim();
  return kept;
}

// Top-p: keeps the smallest set of most likely candidates whose weights reach `mass`, by bisection.
void apply_top_p(Candidates& candidates, const float* weights, double mass) {
  auto first = candidates.begin(), last = candidates.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    double upper = 0;
    for (auto it = first; it != middle; ++it) upper += weights[it->id];
    if (upper >= mass) {
      last = middle;
    } else {
      first = middle;
      mass -= upper;
    }
  }
  candidates.erase(last, candidates.end());
}

// SplitMix64.
constexpr uint64_t kGoldenGamma = 0x9E3779B97F4A7C15;
uint64_t splitmix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Samples by the exponential race, which is equivalent to Gumbel-max: the token with the smallest
// exponential noise / weight wins. A token's noise is a hash of the seed, the position and its id,
// so it depends on no other token.
int exponential_race(const Candidates& candidates, const float* weights,
                     const SamplingMetadata& params) {
  const uint64_t noise_seed =
      splitmix64(splitmix64(params.seed + kGoldenGamma) + kGoldenGamma * params.position);
  double best = INFINITY;
  int winner = kAllMasked;
  for (const Candidate& candidate : candidates) {
    const double uniform =
        (int64_t(splitmix64(noise_seed + kGoldenGamma * candidate.id) >> 12) + 0.5) * 0x1p-52;
    const double weight = weights[candidate.id];
    if (uniform > best * weight) continue;  // The noise is at least `uniform`: skip the log.
    const double time = -std::log1p(-uniform) / weight;
    if (time < best) {
      best = time;
      winner = candidate.id;
    }
  }
  return winner;
}

// Applies the repetition, frequency and presence penalties to one logit. `occurrences` is as in
// SamplingMetadata::count_table.
void penalize_token(float& logit, float occurrences, const SamplingMetadata& params) {
  if (occurrences < 0 || logit == -kInfinity) return;
  const float scaled =
      logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  logit = std::clamp(scaled, -FLT_MAX / 4, FLT_MAX / 4) - params.frequency_penalty * occurrences -
          params.presence_penalty * (occurrences > 0 ? 1.0f : 0.0f);
}

// Applies the penalties to a whole row. Most tokens are unseen, so runs of them are skipped by
// testing their sign bits, which vectorizes.
void penalize_row(float* logits, int count, const float* token_counts,
                  const SamplingMetadata& params) {
  constexpr int kRun = 16;
  int first = 0;
  for (; first + kRun <= count; first += kRun) {
    int32_t bits[kRun], unseen = -1;
    std::memcpy(bits, token_counts + first, sizeof bits);
    for (int32_t word : bits) unseen &= word;
    if (unseen < 0) continue;
    for (int id = first; id < first + kRun; ++id) {
      penalize_token(logits[id], token_counts[id], params);
    }
  }
  for (int id = first; id < count; ++id) penalize_token(logits[id], token_counts[id], params);
}

// Applies the penalties from the token lists and the count table. `token_counts` is scratch.
void apply_penalties(float* logits, int count, const SamplingMetadata& params,
                     float* token_counts) {
  if (params.prompt_token_ids.empty() && params.output_token_ids.empty()) {
    if (params.count_table) penalize_row(logits, count, params.count_table, params);
    return;
  }
  if (params.count_table) {
    std::copy_n(params.count_table, count, token_counts);
  } else {
    std::fill_n(token_counts, count, -1.0f);
  }
  for (int id : params.prompt_token_ids) token_counts[id] = std::max(token_counts[id], 0.0f);
  for (int id : params.output_token_ids) token_counts[id] = std::max(token_counts[id], 0.0f) + 1;
  if (params.count_table) return penalize_row(logits, count, token_counts, params);
  for (const auto* ids : {&params.prompt_token_ids, &params.output_token_ids}) {
    for (int id : *ids) penalize_token(logits[id], std::exchange(token_counts[id], -1.0f), params);
  }
}

void apply_grammar_bitmask(float* logits, int count, const std::vector<uint8_t>& grammar_bitmask) {
  const int covered = std::min<size_t>(count, 8 * grammar_bitmask.size());
  std::fill(logits + covered, logits + count, -kInfinity);
  for (int first = 0; first < covered; first += 8) {
    const unsigned masked = ~grammar_bitmask[first / 8] & 0xFF;
    const int width = std::min(8, covered - first);
    if (masked == 0xFF && width == 8) {  // Most masks allow nearly nothing or nearly all.
      std::fill_n(logits + first, 8, -kInfinity);
      continue;
    }
    for (unsigned remaining = masked & ((1u << width) - 1); remaining; remaining &= remaining - 1) {
      logits[first + __builtin_ctz(remaining)] = -kInfinity;
    }
  }
}

// Copies `raw` to `logits`, and applies the allowed and banned ids, logit bias and penalties.
void process_logits(const float* raw, int count, const SamplingMetadata& params, float* logits,
                    float* scratch) {
  if (params.allowed_token_ids.empty()) {
    std::copy_n(raw, count, logits);
  } else {
    std::fill_n(logits, count, -kInfinity);
    for (int id : params.allowed_token_ids) logits[id] = raw[id];
  }
  for (int id : params.banned_token_ids) logits[id] = -kInfinity;
  for (const auto& [id, logit_bias] : params.logit_bias) logits[id] += logit_bias;
  if (params.bias_table) {
    for (int id = 0; id < count; ++id) logits[id] += params.bias_table[id];
  }
  apply_penalties(logits, count, params, scratch);
}

// The tokens that pass min-p, top-k and top-p. `weights` are unnormalized probabilities, and
// `total` is their sum.
Candidates filter_candidates(const float* logits, const float* weights, int count, double total,
                             const SamplingMetadata& params) {
  // The most likely token has a weight of 1, so min-p is a plain threshold.
  float floor = std::max(params.min_p, FLT_MIN);
  const bool has_top_k = params.top_k > 0 && params.top_k < count;
  Candidates candidates;
  if (has_top_k) {
    candidates = top_k_candidates(logits, count, params.top_k);
    const auto is_below_floor = [&](const Candidate& c) { return weights[c.id] < floor; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_below_floor),
                     candidates.end());
  } else {
    // Tokens below this weight sum to less than the mass that top-p drops.
    if (params.min_p == 0) floor = std::max<float>(floor, 0.5 * (1 - params.top_p) * total / count);
    for (int id = 0; id < count; ++id) {
      if (weights[id] >= floor) candidates.push_back({logits[id], id});
    }
  }
  if (params.top_p < 1) {
    if (has_top_k || params.min_p > 0) {
      total = 0;
      for (const Candidate& candidate : candidates) total += weights[candidate.id];
    }
    apply_top_p(candidates, weights, params.top_p * total);
  }
  return candidates;
}

int sample_row(const SamplingKernels& kernels, float* raw, int count,
               const SamplingMetadata& params, bool keep_processed, float* scratch) {
  if (!std::isfinite(kernels.maximum(raw, count))) return kNotFinite;
  if (!params.grammar_bitmask.empty()) apply_grammar_bitmask(raw, count, params.grammar_bitmask);
  float *logits = scratch, *weights = scratch + count;
  process_logits(raw, count, params, logits, weights);
  const float max_logit = kernels.maximum(logits, count);
  if (max_logit == -kInfinity) return kAllMasked;
  if (params.temperature == 0) {
    if (keep_processed) std::copy_n(logits, count, raw);
    return std::find(logits, logits + count, max_logit) - logits;
  }
  const double total = kernels.exp_sum(logits, count, max_logit, 1 / params.temperature, weights);
  const Candidates candidates = filter_candidates(logits, weights, count, total, params);
  if (keep_processed) {
    std::fill_n(raw, count, -kInfinity);
    for (const Candidate& c : candidates) {
      raw[c.id] = std::min(c.logit / params.temperature, FLT_MAX);
    }
  }
  return exponential_race(candidates, weights, params);
}

}  // namespace

std::vector<int> sample(CpuContext& ctx, MatrixView logits,
                        const std::vector<const SamplingMetadata*>& metadata, bool keep_processed) {
  std::vector<int> tokens(logits.rows);
  ctx.pool.run(logits.rows, [&](int row, int thread) {
    float* scratch = ctx.thread_scratch[thread].floats(2 * size_t(logits.width));
    tokens[row] = sample_row(ctx.kernels.sampling, logits[row], logits.width, *metadata[row],
                             keep_processed, scratch);
  });
  return tokens;
}

std::vector<Logprobs> compute_logprobs(CpuContext& ctx, MatrixView logits,
                                       const std::vector<LogprobRequest>& requests,
                                       bool normalize) {
  std::vector<Logprobs> results(requests.size());
  ctx.pool.run(requests.size(), [&](int i, int) {
    const LogprobRequest& request = requests[i];
    const float* row = logits[request.row];
    Logprobs& result = results[i];
    const float max_logit = ctx.kernels.sampling.maximum(row, logits.width),
                token_logit = row[request.token_id];
    if (!std::isfinite(max_logit)) {
      result.value = NAN;
      return;
    }
    const double shift = normalize ? max_logit + std::log(ctx.kernels.sampling.exp_sum(
                                                     row, logits.width, max_logit, 1, nullptr))
                                   : 0;
    result.value = token_logit - shift;
    int rank = 1;  // In 32 bits, unlike std::count_if's, so that it has a logit's lanes.
    for (int id = 0; id < request.token_id; ++id) rank += row[id] >= token_logit;
    for (int id = request.token_id; id < logits.width; ++id) rank += row[id] > token_logit;
    result.rank = rank;
    const int count =
        request.logprob_token_ids.empty() ? std::min(request.num_logprobs, logits.width) : 0;
    Candidates best = top_k_candidates(row, logits.width, count);
    std::sort(best.begin(), best.end());
    for (int id : request.logprob_token_ids) best.push_back({row[id], id});
    for (const Candidate& candidate : best) {
      result.top_ids.push_back(candidate.id);
      result.top_values.push_back(candidate.logit - shift);
    }
  });
  return results;
}

}  // namespace stoker
