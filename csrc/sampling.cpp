// Choosing and scoring tokens, without sorting the vocabulary. Ties go to the lowest id.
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

  bool operator<(const Candidate& other) const {  // The likelier comes first.
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

using Candidates = std::vector<Candidate>;

// The k likeliest, in no order. Few logits pass the running threshold, so this is one scan.
Candidates likeliest(const float* logits, int count, int k) {
  Candidates kept;
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end());
    kept.resize(k);
    return kept.back().logit;
  };
  float threshold = NAN;  // Lets everything pass.
  for (int id = 0; id < count && k > 0; ++id) {
    if (logits[id] <= threshold) continue;
    kept.push_back({logits[id], id});
    if (int(kept.size()) == 2 * k + 64) threshold = trim();
  }
  if (int(kept.size()) > k) trim();
  return kept;
}

// Keeps the fewest of the likeliest whose weights reach `mass`, by halving the undecided ones.
void keep_nucleus(Candidates& candidates, const float* weights, double mass) {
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
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Each token draws an exponential time from a hash, and the first to arrive, at a speed of its
// weight, wins. A token's time depends on no other token.
int race(const Candidates& candidates, const float* weights, const Draw& draw) {
  const uint64_t stream = mix(mix(draw.seed + kGolden) + kGolden * draw.position);
  double best = INFINITY;
  int winner = kAllMasked;
  for (const Candidate& candidate : candidates) {
    const double uniform = (int64_t(mix(stream + kGolden * candidate.id) >> 12) + 0.5) * 0x1p-52;
    const double weight = weights[candidate.id];
    if (uniform > best * weight) continue;  // The time is at least `uniform`: skip the logarithm.
    const double time = -std::log1p(-uniform) / weight;
    if (time < best) best = time, winner = candidate.id;
  }
  return winner;
}

void penalise_one(float& logit, float times, const Draw& draw) {
  if (times < 0 || logit == -kInfinity) return;
  const float scaled =
      logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
  logit = std::clamp(scaled, -FLT_MAX / 4, FLT_MAX / 4) - draw.frequency_penalty * times -
          draw.presence_penalty * (times > 0);
}

// Most tokens are unseen, so runs of them are passed by their sign bits, which vectorizes.
void penalise_all(float* logits, int count, const float* uses, const Draw& draw) {
  constexpr int kRun = 16;
  int first = 0;
  for (; first + kRun <= count; first += kRun) {
    int32_t bits[kRun], unseen = -1;
    std::memcpy(bits, uses + first, sizeof bits);
    for (int32_t each : bits) unseen &= each;
    if (unseen < 0) continue;
    for (int id = first; id < first + kRun; ++id) penalise_one(logits[id], uses[id], draw);
  }
  for (int id = first; id < count; ++id) penalise_one(logits[id], uses[id], draw);
}

void penalise(float* logits, int count, const Draw& draw, float* uses) {
  if (draw.prompt.empty() && draw.output.empty()) {
    if (draw.counts) penalise_all(logits, count, draw.counts, draw);
    return;
  }
  if (draw.counts) {
    std::copy_n(draw.counts, count, uses);
  } else {
    std::fill_n(uses, count, -1.0f);
  }
  for (int id : draw.prompt) uses[id] = std::max(uses[id], 0.0f);
  for (int id : draw.output) uses[id] = std::max(uses[id], 0.0f) + 1;
  if (draw.counts) return penalise_all(logits, count, uses, draw);
  for (const auto* ids : {&draw.prompt, &draw.output}) {
    for (int id : *ids) penalise_one(logits[id], std::exchange(uses[id], -1.0f), draw);
  }
}

void apply_mask(float* logits, int count, const std::vector<uint8_t>& mask) {
  const int covered = std::min<size_t>(count, 8 * mask.size());
  std::fill(logits + covered, logits + count, -kInfinity);
  for (int first = 0; first < covered; first += 8) {
    const unsigned banned = ~mask[first / 8] & 0xFF;
    const int width = std::min(8, covered - first);
    if (banned == 0xFF && width == 8) {  // Most masks allow nearly nothing or nearly all.
      std::fill_n(logits + first, 8, -kInfinity);
      continue;
    }
    for (unsigned left = banned & ((1u << width) - 1); left; left &= left - 1) {
      logits[first + __builtin_ctz(left)] = -kInfinity;
    }
  }
}

// Writes the logits as the request's masks, biases and penalties leave them.
void constrain(const float* raw, int count, const Draw& draw, float* logits, float* spare) {
  if (draw.allowed.empty()) {
    std::copy_n(raw, count, logits);
  } else {
    std::fill_n(logits, count, -kInfinity);
    for (int id : draw.allowed) logits[id] = raw[id];
  }
  for (int id : draw.banned) logits[id] = -kInfinity;
  for (const auto& [id, bias] : draw.bias) logits[id] += bias;
  if (draw.biases) {
    for (int id = 0; id < count; ++id) logits[id] += draw.biases[id];
  }
  penalise(logits, count, draw, spare);
}

Candidates filter(const float* logits, const float* weights, int count, double total,
                  const Draw& draw) {
  // The likeliest token has a weight of 1, so min-p is a plain threshold.
  float floor = std::max(draw.min_p, FLT_MIN);
  const bool limited = draw.top_k > 0 && draw.top_k < count;
  Candidates candidates;
  if (limited) {
    candidates = likeliest(logits, count, draw.top_k);
    const auto light = [&](const Candidate& c) { return weights[c.id] < floor; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), light), candidates.end());
  } else {
    // Tokens this light cannot make up what top-p drops, even all together.
    if (draw.min_p == 0) floor = std::max<float>(floor, 0.5 * (1 - draw.top_p) * total / count);
    for (int id = 0; id < count; ++id) {
      if (weights[id] >= floor) candidates.push_back({logits[id], id});
    }
  }
  if (draw.top_p < 1) {
    if (limited || draw.min_p > 0) {
      total = 0;
      for (const Candidate& candidate : candidates) total += weights[candidate.id];
    }
    keep_nucleus(candidates, weights, draw.top_p * total);
  }
  return candidates;
}

int choose(const SamplingKernels& kernels, float* raw, int count, const Draw& draw, bool keep,
           float* scratch) {
  if (!std::isfinite(kernels.maximum(raw, count))) return kNotFinite;
  if (!draw.mask.empty()) apply_mask(raw, count, draw.mask);
  float *logits = scratch, *weights = scratch + count;
  constrain(raw, count, draw, logits, weights);
  const float top = kernels.maximum(logits, count);
  if (top == -kInfinity) return kAllMasked;
  if (draw.temperature == 0) {
    if (keep) std::copy_n(logits, count, raw);
    return std::find(logits, logits + count, top) - logits;
  }
  const double total = kernels.exp_sum(logits, count, top, 1 / draw.temperature, weights);
  const Candidates candidates = filter(logits, weights, count, total, draw);
  if (keep) {
    std::fill_n(raw, count, -kInfinity);
    for (const Candidate& c : candidates) raw[c.id] = std::min(c.logit / draw.temperature, FLT_MAX);
  }
  return race(candidates, weights, draw);
}

}  // namespace

std::vector<int> sample(Cpu& cpu, Rows logits, const std::vector<const Draw*>& draws, bool keep) {
  std::vector<int> tokens(logits.count);
  cpu.pool.run(logits.count, [&](int row, int thread) {
    float* scratch = cpu.scratch[thread].floats(2 * size_t(logits.width));
    tokens[row] =
        choose(cpu.kernels.sampling, logits[row], logits.width, *draws[row], keep, scratch);
  });
  return tokens;
}

std::vector<Score> score(Cpu& cpu, Rows logits, const std::vector<Ask>& asks, bool normalise) {
  std::vector<Score> scores(asks.size());
  cpu.pool.run(asks.size(), [&](int i, int) {
    const Ask& ask = asks[i];
    const float* row = logits[ask.row];
    Score& score = scores[i];
    const float top = cpu.kernels.sampling.maximum(row, logits.width), own = row[ask.token];
    if (!std::isfinite(top)) {
      score.value = NAN;
      return;
    }
    const double shift =
        normalise ? top + std::log(cpu.kernels.sampling.exp_sum(row, logits.width, top, 1, nullptr))
                  : 0;
    score.value = own - shift;
    score.rank =
        1 + std::count_if(row, row + ask.token, [&](float x) { return x >= own; }) +
        std::count_if(row + ask.token, row + logits.width, [&](float x) { return x > own; });
    const int count = ask.named.empty() ? std::min(ask.alternatives, logits.width) : 0;
    Candidates best = likeliest(row, logits.width, count);
    std::sort(best.begin(), best.end());
    for (int id : ask.named) best.push_back({row[id], id});
    for (const Candidate& candidate : best) {
      score.top_ids.push_back(candidate.id);
      score.top_values.push_back(candidate.logit - shift);
    }
  });
  return scores;
}

}  // namespace stoker
