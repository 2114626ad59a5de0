// The kernels of multi-head latent attention (MLA), and of the sparse attention indexer.
//
// All heads read the same cache row, so here a lane is a head, and a token's rows are gathered
// once.
#pragma once

#include "attention.h"

namespace stoker {
namespace {

// For each key, the sum over heads of weight * relu(q . k).
template <Dtype D>
void indexer_scores_for(const KvCache& cache, const int32_t* blocks, int first, int last,
                        const float* q, const float* weights, int heads, float* scores,
                        float* scratch) {
  const int stride = round_up(cache.head_dim, kPanel), block_pages = cache.block_size / kPanel;
  for (int head = 0; head < heads; ++head) {
    for (int at = 0; at < cache.head_dim; at += kLanes) {
      const Vec part = load_partial(q + head * cache.head_dim + at, cache.head_dim - at);
      TileFormat<D>::store_a(scratch + head * stride, at, part);
    }
  }
  const char* pages[kKvSegment / kPanel];
  const int count = min(kKvSegment / kPanel, (last - first) / kPanel + 1);
  for (int i = 0; i < count; ++i) {
    const int page = first / kPanel + i;
    pages[i] = PageLayout<D>{cache}.at(blocks[page / block_pages], 0, page % block_pages);
  }
  KeyRange range{};
  range.pages = pages;
  __builtin_memset(scores, 0, sizeof(float) * count * kPanel);
  const int tiles = ceil_div(heads, kTileRows);
  for (int tile = 0; tile < tiles; ++tile) {
    alignas(64) float qk[kTileRows * kKvSegment];
    const int head = tile_start(tile, tiles, heads);
    dispatch_rows(tile_start(tile + 1, tiles, heads) - head, [&](auto r) INLINE_LAMBDA {
      matmul_qk<D, r.value>(cache, range, 0, count, scratch + head * stride, stride, qk);
      for (int at = 0; at < count * kPanel; at += kLanes) {
        Vec sum = load(scores + at);
        UNROLL for (int i = 0; i < r.value; ++i) {
          const Vec positive = max_skip_nan(load(qk + i * kKvSegment + at), Vec{});
          sum = mul_add(splat(weights[head + i]), positive, sum);
        }
        store(scores + at, sum);
      }
    });
  }
}

void indexer_scores(const KvCache& cache, const int32_t* blocks, int first, int last,
                    const float* q, const float* weights, int heads, float* scores,
                    float* scratch) {
  dispatch_dtype(cache.type, [&](auto d) {
    indexer_scores_for<d.value>(cache, blocks, first, last, q, weights, heads, scores, scratch);
  });
}

// Dequantizes one FP8 cache row to floats.
INLINE void dequantize_fp8_row(const MlaCache& cache, const char* row, float* out, float* scratch) {
  const int width = cache.width, kv_lora_rank = cache.kv_lora_rank;
  const Vec latent_scale = splat(load<Fp8Scale>(row + width).value());
  const Vec rope_scale = splat(load<Fp8Scale>(row + width + 1).value());
  for (int at = 0; at < width; at += 2 * kLanes) store(scratch + at / 2, widen_e4m3(row + at));
  for (int at = 0; at < width; at += kLanes) {
    const Vec scale = lane_indices() < kv_lora_rank - at ? latent_scale : rope_scale;
    store(out + at, even_bf16(load_halves(scratch + at / 2)) * scale);
  }
}

INLINE void widen_row(Dtype type, const char* row, int width, float* out) {
  for (int at = 0; at < width; at += kLanes) {
    if (type == Dtype::f32) {
      store(out + at, load(row + 4 * at));
    } else if (type == Dtype::f16) {
      store(out + at, load_f16(row + 2 * at));
    } else {
      store(out + at, even_bf16(__builtin_convertvector(load<Halves>(row + 2 * at), Bits)));
    }
  }
}

// One operand of a float32 GEMM. `stride` separates rows of A or panels of B, and `step` separates
// consecutive values along K.
struct Operand {
  const float* data;
  size_t stride, step;
};

template <int R, int P = panels_for(R)>
INLINE void gemm_panels(Operand a, Operand b, int steps, int panel, int panels, float* out,
                        size_t stride) {
  for (; panel + P <= panels; panel += P) {
    Tile<Dtype::f32, R, P> tile;
    tile.clear();
    const float *x = a.data, *y = b.data + panel * b.stride;
    for (int step = 0; step < steps; ++step, x += a.step, y += b.step) {
      tile.step(x, a.stride, [&](int p) INLINE_LAMBDA {
        return reinterpret_cast<const char*>(y + p * b.stride);
      });
    }
    tile.write(out + panel * kPanel, stride);
  }
  if constexpr (P > 1) gemm_panels<R, P / 2>(a, b, steps, panel, panels, out, stride);
}

// A float32 GEMM with strided operands. `steps` is K.
__attribute__((noinline)) void gemm_f32(Operand a, int rows, Operand b, int panels, int steps,
                                        float* out, size_t stride) {
  const int tiles = ceil_div(rows, kTileRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = tile_start(tile, tiles, rows);
    const Operand a_tile{a.data + row * a.stride, a.stride, a.step};
    dispatch_rows(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINE_LAMBDA {
      gemm_panels<r.value>(a_tile, b, steps, 0, panels, out + row * stride, stride);
    });
  }
}

void attend_mla(const MlaCache& cache, const MlaTask& task, float* scratch) {
  const size_t width = cache.width, heads = round_up(task.heads, kPanel);
  float *rows = scratch, *scores = rows + kMlaSegment * width;
  for (int key = 0; key < task.keys; ++key) {
    const char* ahead = task.rows[min(key + 2, task.keys - 1)];
    for (size_t at = 0; at < width * bytes_of(cache.type); at += 64) __builtin_prefetch(ahead + at);
    if (cache.type == Dtype::e4m3) {
      dequantize_fp8_row(cache, task.rows[key], rows + key * width, scores);
    } else {
      widen_row(cache.type, task.rows[key], width, rows + key * width);
    }
  }
  const int inputs = cache.kv_lora_rank + cache.rope_dim;
  gemm_f32({rows, width, 1}, task.keys, {task.q, size_t(inputs) * kPanel, kPanel}, heads / kPanel,
           inputs, scores, heads);

  const SoftmaxState states{task.states, round_up(cache.kv_lora_rank, kPanel)};
  for (int head = 0; head < task.heads; head += kLanes) {
    Vec row_max = splat(-kInfinity), sum{};
    for (int key = 0; key < task.keys; ++key) {
      row_max = max_skip_nan(load(scores + key * heads + head), row_max);
    }
    for (int key = 0; key < task.keys; ++key) {
      const Vec weight = exp2(load(scores + key * heads + head) - row_max);
      store(scores + key * heads + head, weight);
      sum += weight;
    }
    for (int i = 0; i < min(kLanes, task.heads - head); ++i) {
      states[head + i][states.width] = row_max[i];
      states[head + i][states.width + 1] = sum[i];
    }
  }
  gemm_f32({scores, 1, heads}, task.heads, {rows, kPanel, width}, states.width / kPanel, task.keys,
           states.data, states.stride());
}

void merge_mla(const float* states, size_t stride, int count, int kv_lora_rank, float* out,
               float* scratch) {
  const SoftmaxState total{scratch, round_up(kv_lora_rank, kPanel)};
  total.clear(1);
  for (int i = 0; i < count; ++i) total.merge_from(0, states + i * stride);
  total.normalize(0, kv_lora_rank, out);
}

}  // namespace
}  // namespace stoker
