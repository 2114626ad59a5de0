// Attention over latent rows, and the scores of the indexer that chooses among them.
//
// All heads read the same row, so here a lane is a head, and a token's rows are gathered once.
#pragma once

#include "attention.h"

namespace stoker {
namespace {

template <Dtype D>
void index_keys(const Cache& cache, const int32_t* blocks, int first, int last, const float* q,
                const float* weights, int heads, float* scores, float* scratch) {
  const int stride = round_up(cache.head_dim, kPanel), block_pages = cache.block_size / kPanel;
  for (int head = 0; head < heads; ++head) {
    for (int at = 0; at < cache.head_dim; at += kLanes) {
      const Vec part = load_some(q + head * cache.head_dim + at, cache.head_dim - at);
      Format<D>::put_left(scratch + head * stride, at, part);
    }
  }
  const char* pages[kSegment / kPanel];
  const int count = min(kSegment / kPanel, (last - first) / kPanel + 1);
  for (int i = 0; i < count; ++i) {
    const int page = first / kPanel + i;
    pages[i] = Pages<D>{cache}.at(blocks[page / block_pages], 0, page % block_pages);
  }
  Visit visit{};
  visit.pages = pages;
  __builtin_memset(scores, 0, sizeof(float) * count * kPanel);
  const int tiles = ceil_div(heads, kRows);
  for (int tile = 0; tile < tiles; ++tile) {
    alignas(64) float products[kRows * kSegment];
    const int head = tile_start(tile, tiles, heads);
    with_rows(tile_start(tile + 1, tiles, heads) - head, [&](auto r) INLINED {
      score_pages<D, r.value>(cache, visit, 0, count, scratch + head * stride, stride, products);
      for (int at = 0; at < count * kPanel; at += kLanes) {
        Vec sum = load(scores + at);
        UNROLL for (int i = 0; i < r.value; ++i) {
          const Vec positive = larger(load(products + i * kSegment + at), Vec{});
          sum = mul_add(splat(weights[head + i]), positive, sum);
        }
        store(scores + at, sum);
      }
    });
  }
}

void index(const Cache& cache, const int32_t* blocks, int first, int last, const float* q,
           const float* weights, int heads, float* scores, float* scratch) {
  with_dtype(cache.type, [&](auto d) {
    index_keys<d.value>(cache, blocks, first, last, q, weights, heads, scores, scratch);
  });
}

INLINE void widen_fp8_row(const LatentCache& cache, const char* row, float* out, float* spare) {
  const int width = cache.width, rank = cache.rank;
  const Vec latent_scale = splat(load<Fp8Scale>(row + width).value());
  const Vec rope_scale = splat(load<Fp8Scale>(row + width + 1).value());
  for (int at = 0; at < width; at += 2 * kLanes) store(spare + at / 2, widen_e4m3(row + at));
  for (int at = 0; at < width; at += kLanes) {
    const Vec scale = lane_numbers() < rank - at ? latent_scale : rope_scale;
    store(out + at, first_half(load_halves(spare + at / 2)) * scale);
  }
}

INLINE void widen_row(Dtype type, const char* row, int width, float* out) {
  for (int at = 0; at < width; at += kLanes) {
    if (type == Dtype::f32) {
      store(out + at, load(row + 4 * at));
    } else if (type == Dtype::f16) {
      store(out + at, load_f16(row + 2 * at));
    } else {
      store(out + at, first_half(__builtin_convertvector(load<Halves>(row + 2 * at), Bits)));
    }
  }
}

// One side of a product of floats: the distance between its rows or panels, and between its steps.
struct Operand {
  const float* data;
  size_t stride, step;
};

template <int R, int P = panels_for(R)>
INLINE void multiply_panels(Operand left, Operand right, int steps, int panel, int panels,
                            float* out, size_t stride) {
  for (; panel + P <= panels; panel += P) {
    Tile<Dtype::f32, R, P> tile;
    tile.clear();
    const float *x = left.data, *y = right.data + panel * right.stride;
    for (int step = 0; step < steps; ++step, x += left.step, y += right.step) {
      tile.step(x, left.stride,
                [&](int p) INLINED { return reinterpret_cast<const char*>(y + p * right.stride); });
    }
    tile.write(out + panel * kPanel, stride);
  }
  if constexpr (P > 1) multiply_panels<R, P / 2>(left, right, steps, panel, panels, out, stride);
}

__attribute__((noinline)) void multiply_floats(Operand left, int rows, Operand right, int panels,
                                               int steps, float* out, size_t stride) {
  const int tiles = ceil_div(rows, kRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = tile_start(tile, tiles, rows);
    const Operand some{left.data + row * left.stride, left.stride, left.step};
    with_rows(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINED {
      multiply_panels<r.value>(some, right, steps, 0, panels, out + row * stride, stride);
    });
  }
}

void attend_latent(const LatentCache& cache, const LatentTask& task, float* scratch) {
  const size_t width = cache.width, heads = round_up(task.heads, kPanel);
  float *rows = scratch, *scores = rows + kLatentSegment * width;
  for (int key = 0; key < task.keys; ++key) {
    const char* ahead = task.rows[min(key + 2, task.keys - 1)];
    for (size_t at = 0; at < width * bytes_of(cache.type); at += 64) __builtin_prefetch(ahead + at);
    if (cache.type == Dtype::e4m3) {
      widen_fp8_row(cache, task.rows[key], rows + key * width, scores);
    } else {
      widen_row(cache.type, task.rows[key], width, rows + key * width);
    }
  }
  const int inputs = cache.rank + cache.rope;
  multiply_floats({rows, width, 1}, task.keys, {task.q, size_t(inputs) * kPanel, kPanel},
                  heads / kPanel, inputs, scores, heads);

  const States states{task.states, round_up(cache.rank, kPanel)};
  for (int head = 0; head < task.heads; head += kLanes) {
    Vec top = splat(-kInfinity), sum{};
    for (int key = 0; key < task.keys; ++key) top = larger(load(scores + key * heads + head), top);
    for (int key = 0; key < task.keys; ++key) {
      const Vec weight = exp2(load(scores + key * heads + head) - top);
      store(scores + key * heads + head, weight);
      sum += weight;
    }
    for (int i = 0; i < min(kLanes, task.heads - head); ++i) {
      states[head + i][states.width] = top[i];
      states[head + i][states.width + 1] = sum[i];
    }
  }
  multiply_floats({scores, 1, heads}, task.heads, {rows, kPanel, width}, states.width / kPanel,
                  task.keys, states.data, states.stride());
}

void merge_latent(const float* states, size_t stride, int count, int rank, float* out,
                  float* scratch) {
  const States total{scratch, round_up(rank, kPanel)};
  total.clear(1);
  for (int i = 0; i < count; ++i) total.absorb(0, states + i * stride);
  total.finish(0, rank, out);
}

}  // namespace
}  // namespace stoker
