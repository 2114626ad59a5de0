// Multi-head latent attention (MLA) and the sparse attention indexer, split into tasks. A token's
// result does not depend on the other tokens of the batch.
#include <cmath>
#include <functional>
#include <numeric>

#include "fp8_scale.h"
#include "layers.h"

namespace stoker {
namespace {

// Tokens are processed in chunks whose intermediate results fit in the last-level cache.
constexpr size_t kChunkFloats = 2 << 20;

// One task: one token against one KV segment.
struct Split {
  int token, segment;
};

// Tokens [first, last), and their tasks.
struct Chunk {
  int first, last;
  std::vector<Split> splits;
  std::vector<int> starts;  // Each token's first split, and then the number of splits.
};

template <class Segments>
Chunk next_chunk(int first, int tokens, size_t split_floats, Segments segments) {
  Chunk chunk{first, first, {}, {0}};
  for (; chunk.last < tokens && chunk.splits.size() * split_floats < kChunkFloats; ++chunk.last) {
    for (int i = 0; i < segments(chunk.last); ++i) chunk.splits.push_back({chunk.last, i});
    chunk.starts.push_back(chunk.splits.size());
  }
  return chunk;
}

// Writes the positions of the `count` best scores, in ascending order. Ties go to the earliest.
void select_topk(float* scores, int length, int count, float* sorted, int32_t* out) {
  for (int i = 0; i < length; ++i) {
    sorted[i] = scores[i] = std::isnan(scores[i]) ? -kInfinity : scores[i];
  }
  std::nth_element(sorted, sorted + count - 1, sorted + length, std::greater<>());
  const float threshold = sorted[count - 1];
  int ties = std::count(sorted, sorted + count, threshold);
  for (int i = 0; i < length; ++i) {
    if (scores[i] > threshold || (scores[i] == threshold && ties-- > 0)) *out++ = i;
  }
}

template <Dtype D>
void store_row(const MlaCache& cache, const float* kv_c, const float* key, char* row) {
  auto* stored = reinterpret_cast<typename Scalar<D>::Stored*>(row);
  for (int i = 0; i < cache.kv_lora_rank; ++i) stored[i] = Scalar<D>::from_float(kv_c[i]);
  for (int i = 0; i < cache.rope_dim; ++i) {
    stored[cache.kv_lora_rank + i] = Scalar<D>::from_float(key[i]);
  }
}

// Quantizes `x` to FP8, and returns the exponent of its scale.
uint8_t store_scaled(const float* x, int count, uint8_t* out) {
  const Fp8Scale scale = Fp8Scale::of(x, count);
  for (int i = 0; i < count; ++i) out[i] = Scalar<Dtype::e4m3>::from_float(x[i] * scale.inverse());
  return scale.exponent;
}

void store_fp8_row(const MlaCache& cache, const float* kv_c, const float* key, char* row) {
  auto* stored = reinterpret_cast<uint8_t*>(row);
  stored[cache.width] = store_scaled(kv_c, cache.kv_lora_rank, stored);
  stored[cache.width + 1] = store_scaled(key, cache.rope_dim, stored + cache.kv_lora_rank);
}

// Packs one panel of a token's heads as [kv_lora_rank + rope_dim][kPanel], times `scale`.
void pack_query(const MlaCache& cache, const MlaInputs& in, int token, int panel, float scale,
                float* out) {
  const int heads = in.q_absorbed.width / cache.kv_lora_rank, head_dim = in.queries.width / heads;
  std::fill_n(out, (cache.kv_lora_rank + cache.rope_dim) * kPanel, 0.0f);
  for (int head = panel * kPanel; head < std::min(heads, (panel + 1) * kPanel); ++head, ++out) {
    const float* q_absorbed = in.q_absorbed[token] + head * cache.kv_lora_rank;
    const float* q_pe = in.queries[token] + (head + 1) * head_dim - cache.rope_dim;
    for (int i = 0; i < cache.kv_lora_rank; ++i) out[i * kPanel] = q_absorbed[i] * scale;
    for (int i = 0; i < cache.rope_dim; ++i) {
      out[(cache.kv_lora_rank + i) * kPanel] = q_pe[i] * scale;
    }
  }
}

}  // namespace

void indexer_topk(CpuContext& ctx, MatrixView q, MatrixView keys, MatrixView weights,
                  const KvCache& cache, const PagedBatch& batch, TopkIndices out) {
  const int32_t* positions = batch.positions;
  ctx.for_each_row(keys.rows, 8 * keys.width, [&](int token) {
    const int slot = slot_of(batch.block_table_of(token), positions[token], cache.block_size);
    ctx.kernels.layers.store_kv(cache, slot, 0, keys[token], nullptr);
  });
  const auto segments = [&](int token) {
    return positions[token] < out.top_k ? 0 : positions[token] / kKvSegment + 1;
  };
  for (int first = 0; first < q.rows;) {
    const Chunk chunk = next_chunk(first, q.rows, kKvSegment, segments);
    float* scores = ctx.shared_scratch.floats(chunk.splits.size() * kKvSegment);
    ctx.pool.run(chunk.splits.size(), [&](int i, int thread) {
      const auto [token, segment] = chunk.splits[i];
      float* scratch =
          ctx.thread_scratch[thread].floats(weights.width * round_up(keys.width, kPanel));
      ctx.kernels.layers.indexer_scores(cache, batch.block_table_of(token), segment * kKvSegment,
                                        positions[token], q[token], weights[token], weights.width,
                                        scores + size_t(i) * kKvSegment, scratch);
    });
    ctx.pool.run(chunk.last - first, [&](int i, int thread) {
      const int length = positions[first + i] + 1;
      int32_t* topk = out.positions + size_t(first + i) * out.top_k;
      if (length <= out.top_k) return std::iota(topk, topk + length, 0);
      select_topk(scores + size_t(chunk.starts[i]) * kKvSegment, length, out.top_k,
                  ctx.thread_scratch[thread].floats(length), topk);
    });
    first = chunk.last;
  }
}

void mla_attention(CpuContext& ctx, const MlaInputs& in, TopkIndices topk, const MlaCache& cache,
                   const PagedBatch& batch, float scale, MatrixView out) {
  const auto row_at = [&](const int32_t* blocks, int position) {
    const size_t slot = slot_of(blocks, position, cache.block_size);
    return cache.data + slot * row_bytes(cache);
  };
  ctx.for_each_row(out.rows, 4 * cache.width, [&](int token) {
    char* row = row_at(batch.block_table_of(token), batch.positions[token]);
    const float *kv_c = in.kv_c[token], *key = in.k_pe[token];
    if (cache.type == Dtype::e4m3) return store_fp8_row(cache, kv_c, key, row);
    dispatch_dtype(cache.type, [&](auto d) { store_row<d.value>(cache, kv_c, key, row); });
  });

  const int heads = out.width / cache.kv_lora_rank, panels = ceil_div(heads, kPanel);
  const size_t panel_floats = (cache.kv_lora_rank + cache.rope_dim) * kPanel;
  const size_t state_floats = round_up(cache.kv_lora_rank, kPanel) + kPanel;
  const size_t states = heads * state_floats;
  const auto keys_of = [&](int token) {
    const int length = batch.positions[token] + 1;
    return topk.positions ? std::min(length, topk.top_k) : length;
  };
  const auto segments = [&](int token) { return ceil_div(keys_of(token), kMlaSegment); };
  for (int first = 0; first < out.rows;) {
    const Chunk chunk = next_chunk(first, out.rows, states, segments);
    const int tokens = chunk.last - first;
    float* partials =
        ctx.shared_scratch.floats(chunk.splits.size() * states + tokens * panels * panel_floats);
    float* queries = partials + chunk.splits.size() * states;
    ctx.pool.run(tokens * panels, [&](int i, int) {
      pack_query(cache, in, first + i / panels, i % panels, scale * float(M_LOG2E),
                 queries + i * panel_floats);
    });
    ctx.pool.run(chunk.splits.size(), [&](int i, int thread) {
      const auto [token, segment] = chunk.splits[i];
      const int start = segment * kMlaSegment;
      MlaTask task{queries + (token - first) * panels * panel_floats,
                   heads,
                   std::min(kMlaSegment, keys_of(token) - start),
                   {},
                   partials + i * states};
      const int32_t* blocks = batch.block_table_of(token);
      for (int key = 0; key < task.keys; ++key) {
        const size_t at = size_t(token) * topk.top_k + start + key;
        task.rows[key] = row_at(blocks, topk.positions ? topk.positions[at] : start + key);
      }
      const size_t floats = kMlaSegment * (cache.width + panels * kPanel) + cache.width;
      ctx.kernels.layers.attend_mla(cache, task, ctx.thread_scratch[thread].floats(floats));
    });
    ctx.pool.run(tokens * panels, [&](int task, int thread) {
      const int i = task / panels, start = task % panels * kPanel;
      for (int head = start; head < std::min(heads, start + kPanel); ++head) {
        ctx.kernels.layers.merge_mla(partials + chunk.starts[i] * states + head * state_floats,
                                     states, chunk.starts[i + 1] - chunk.starts[i],
                                     cache.kv_lora_rank, out[first + i] + head * cache.kv_lora_rank,
                                     ctx.thread_scratch[thread].floats(state_floats));
      }
    });
    first = chunk.last;
  }
}

}  // namespace stoker
