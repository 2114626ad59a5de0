// Splitting latent attention and its indexer into tasks. A token's result depends on no other's.
#include <cmath>
#include <functional>
#include <numeric>

#include "fp8_scale.h"
#include "layers.h"

namespace stoker {
namespace {

// Tokens are taken in rounds, so that their intermediate results stay in the last-level cache.
constexpr size_t kRoundFloats = 2 << 20;

struct Piece {
  int token, segment;
};

struct Round {
  int first, last;
  std::vector<Piece> pieces;
  std::vector<int> starts;  // Each token's first piece, and then the number of them.
};

template <class Segments>
Round next_round(int first, int tokens, size_t piece_floats, Segments segments) {
  Round round{first, first, {}, {0}};
  for (; round.last < tokens && round.pieces.size() * piece_floats < kRoundFloats; ++round.last) {
    for (int i = 0; i < segments(round.last); ++i) round.pieces.push_back({round.last, i});
    round.starts.push_back(round.pieces.size());
  }
  return round;
}

// The positions of the best scores, in rising order. Of equal ones the earliest win.
void keep_best(float* scores, int length, int count, float* sorted, int32_t* out) {
  for (int i = 0; i < length; ++i) {
    sorted[i] = scores[i] = std::isnan(scores[i]) ? -kInfinity : scores[i];
  }
  std::nth_element(sorted, sorted + count - 1, sorted + length, std::greater<>());
  const float least = sorted[count - 1];
  int ties = std::count(sorted, sorted + count, least);
  for (int i = 0; i < length; ++i) {
    if (scores[i] > least || (scores[i] == least && ties-- > 0)) *out++ = i;
  }
}

template <Dtype D>
void store_row(const LatentCache& cache, const float* latent, const float* key, char* row) {
  auto* stored = reinterpret_cast<typename Scalar<D>::Stored*>(row);
  for (int i = 0; i < cache.rank; ++i) stored[i] = Scalar<D>::narrow(latent[i]);
  for (int i = 0; i < cache.rope; ++i) stored[cache.rank + i] = Scalar<D>::narrow(key[i]);
}

// Returns the exponent of the scale.
uint8_t store_scaled(const float* x, int count, uint8_t* out) {
  const Fp8Scale scale = Fp8Scale::of(x, count);
  for (int i = 0; i < count; ++i) out[i] = Scalar<Dtype::e4m3>::narrow(x[i] * scale.inverse());
  return scale.exponent;
}

void store_fp8_row(const LatentCache& cache, const float* latent, const float* key, char* row) {
  auto* stored = reinterpret_cast<uint8_t*>(row);
  stored[cache.width] = store_scaled(latent, cache.rank, stored);
  stored[cache.width + 1] = store_scaled(key, cache.rope, stored + cache.rank);
}

void pack_query(const LatentCache& cache, const LatentInputs& in, int token, int panel, float scale,
                float* out) {
  const int heads = in.absorbed.width / cache.rank, head_dim = in.queries.width / heads;
  std::fill_n(out, (cache.rank + cache.rope) * kPanel, 0.0f);
  for (int head = panel * kPanel; head < std::min(heads, (panel + 1) * kPanel); ++head, ++out) {
    const float* absorbed = in.absorbed[token] + head * cache.rank;
    const float* turned = in.queries[token] + (head + 1) * head_dim - cache.rope;
    for (int i = 0; i < cache.rank; ++i) out[i * kPanel] = absorbed[i] * scale;
    for (int i = 0; i < cache.rope; ++i) out[(cache.rank + i) * kPanel] = turned[i] * scale;
  }
}

}  // namespace

void choose_keys(Cpu& cpu, Rows q, Rows keys, Rows weights, const Cache& cache,
                 const Sequences& sequences, Chosen out) {
  const int32_t* positions = sequences.positions;
  cpu.each_row(keys.count, 8 * keys.width, [&](int token) {
    const int slot = slot_of(sequences.blocks_of(token), positions[token], cache.block_size);
    cpu.kernels.layers.store(cache, slot, 0, keys[token], nullptr);
  });
  const auto segments = [&](int token) {
    return positions[token] < out.count ? 0 : positions[token] / kSegment + 1;
  };
  for (int first = 0; first < q.count;) {
    const Round round = next_round(first, q.count, kSegment, segments);
    float* scores = cpu.shared.floats(round.pieces.size() * kSegment);
    cpu.pool.run(round.pieces.size(), [&](int i, int thread) {
      const auto [token, segment] = round.pieces[i];
      float* scratch = cpu.scratch[thread].floats(weights.width * round_up(keys.width, kPanel));
      cpu.kernels.layers.index(cache, sequences.blocks_of(token), segment * kSegment,
                               positions[token], q[token], weights[token], weights.width,
                               scores + size_t(i) * kSegment, scratch);
    });
    cpu.pool.run(round.last - first, [&](int i, int thread) {
      const int length = positions[first + i] + 1;
      int32_t* chosen = out.positions + size_t(first + i) * out.count;
      if (length <= out.count) return std::iota(chosen, chosen + length, 0);
      keep_best(scores + size_t(round.starts[i]) * kSegment, length, out.count,
                cpu.scratch[thread].floats(length), chosen);
    });
    first = round.last;
  }
}

void latent_attention(Cpu& cpu, const LatentInputs& in, Chosen chosen, const LatentCache& cache,
                      const Sequences& sequences, float scale, Rows out) {
  const auto row_at = [&](const int32_t* blocks, int position) {
    const size_t slot = slot_of(blocks, position, cache.block_size);
    return cache.data + slot * row_bytes(cache);
  };
  cpu.each_row(out.count, 4 * cache.width, [&](int token) {
    char* row = row_at(sequences.blocks_of(token), sequences.positions[token]);
    const float *latent = in.latents[token], *key = in.keys[token];
    if (cache.type == Dtype::e4m3) return store_fp8_row(cache, latent, key, row);
    with_dtype(cache.type, [&](auto d) { store_row<d.value>(cache, latent, key, row); });
  });

  const int heads = out.width / cache.rank, panels = ceil_div(heads, kPanel);
  const size_t panel_floats = (cache.rank + cache.rope) * kPanel;
  const size_t state = round_up(cache.rank, kPanel) + kPanel, states = heads * state;
  const auto keys_of = [&](int token) {
    const int length = sequences.positions[token] + 1;
    return chosen.positions ? std::min(length, chosen.count) : length;
  };
  const auto segments = [&](int token) { return ceil_div(keys_of(token), kLatentSegment); };
  for (int first = 0; first < out.count;) {
    const Round round = next_round(first, out.count, states, segments);
    const int tokens = round.last - first;
    float* partials =
        cpu.shared.floats(round.pieces.size() * states + tokens * panels * panel_floats);
    float* queries = partials + round.pieces.size() * states;
    cpu.pool.run(tokens * panels, [&](int i, int) {
      pack_query(cache, in, first + i / panels, i % panels, scale * float(M_LOG2E),
                 queries + i * panel_floats);
    });
    cpu.pool.run(round.pieces.size(), [&](int i, int thread) {
      const auto [token, segment] = round.pieces[i];
      const int start = segment * kLatentSegment;
      LatentTask task{queries + (token - first) * panels * panel_floats,
                      heads,
                      std::min(kLatentSegment, keys_of(token) - start),
                      {},
                      partials + i * states};
      const int32_t* blocks = sequences.blocks_of(token);
      for (int key = 0; key < task.keys; ++key) {
        const size_t at = size_t(token) * chosen.count + start + key;
        task.rows[key] = row_at(blocks, chosen.positions ? chosen.positions[at] : start + key);
      }
      const size_t floats = kLatentSegment * (cache.width + panels * kPanel) + cache.width;
      cpu.kernels.layers.attend_latent(cache, task, cpu.scratch[thread].floats(floats));
    });
    cpu.pool.run(tokens * panels, [&](int task, int thread) {
      const int i = task / panels, start = task % panels * kPanel;
      for (int head = start; head < std::min(heads, start + kPanel); ++head) {
        cpu.kernels.layers.merge_latent(partials + round.starts[i] * states + head * state, states,
                                        round.starts[i + 1] - round.starts[i], cache.rank,
                                        out[first + i] + head * cache.rank,
                                        cpu.scratch[thread].floats(state));
      }
    });
    first = round.last;
  }
}

}  // namespace stoker
