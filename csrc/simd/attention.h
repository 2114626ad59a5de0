// Paged attention for one query or many, with the same bits either way.
//
// Keys are cut into segments at fixed positions. Each segment starts from an empty softmax state,
// and the states are merged from left to right. A masked key has a weight of exactly zero and a
// stored value is always finite, so it does not matter which masked keys a tile passes over.
#pragma once

#include "../layer_kernels.h"
#include "fp8.h"
#include "softmax.h"
#include "tile.h"

namespace stoker {
namespace {

template <Dtype D>
struct Pages {
  const Cache& cache;

  int key_bytes() const { return kPanel * cache.head_dim * bytes_of(D); }
  int key_and_value_bytes() const { return kPanel * (cache.head_dim + cache.width) * bytes_of(D); }
  char* at(int block, int head, int page_in_block) const {
    const size_t bytes = key_and_value_bytes() + kPanel * scale_bytes(D);
    const size_t page = (size_t(block) * cache.heads + head) * (cache.block_size / kPanel);
    return cache.data + (page + page_in_block) * bytes;
  }
};

template <Dtype D>
void store_token(const Cache& cache, int slot, int head, const float* key, const float* value) {
  using S = Scalar<D>;
  constexpr int pack = pack_of(D);
  const Pages<D> pages{cache};
  char* page = pages.at(slot / cache.block_size, head, slot % cache.block_size / kPanel);
  const int token = slot % kPanel;
  auto* keys = reinterpret_cast<typename S::Stored*>(page) + token * pack;
  auto* values = reinterpret_cast<typename S::Stored*>(page + pages.key_bytes()) +
                 token / pack * cache.width * pack + token % pack;
  float key_factor = 1, value_factor = 1;
  if constexpr (D == Dtype::e4m3) {
    auto* scales = reinterpret_cast<Fp8Scale*>(page + pages.key_and_value_bytes());
    scales[token] = Fp8Scale::of(key, cache.head_dim);
    scales[kPanel + token] = Fp8Scale::of(value, cache.head_dim);
    key_factor = scales[token].inverse();
    value_factor = scales[kPanel + token].inverse();
  }
  bool sound = true;
  for (int i = 0; i < cache.head_dim; ++i) {
    keys[i / pack * kPanel * pack + i % pack] = S::narrow(key[i] * key_factor);
    if (!value) continue;
    const auto stored = S::narrow(value[i] * value_factor);
    const bool finite = __builtin_fabsf(S::widen(stored)) < kInfinity;
    values[i * pack] = finite ? stored : 0;
    sound &= finite;
  }
  // Zero times NaN is NaN, so a bad value would reach rows that mask it. A bad key does not.
  if (!sound) keys[0] = S::narrow(__builtin_nanf(""));
}

struct Range {
  int first, last;  // Half open.
};

// What one tile of rows reads of one segment. Keys and pages count from the segment's start.
struct Visit {
  const char* const* pages;
  const char* const* later_pages;  // To prefetch; the same pages where that is someone else's job.
  int values_ahead;                // Likewise: 0, or the distance from keys to values.
  Range keys;                      // Those that any of the rows sees.
  Range seen[kTileRows];
};

template <Dtype D, int R, int P = panels_for(R)>
INLINE void score_pages(const Cache& cache, const Visit& visit, int page, int last, const float* q,
                        int q_stride, float* scores) {
  using F = Format<D>;
  for (; page + P <= last; page += P) {
    const char* keys[P];
    UNROLL for (int p = 0; p < P; ++p) keys[p] = visit.pages[page + p];
    Tile<D, R, P> tile;
    tile.clear();
    const float* left = q;
    const size_t ahead = visit.values_ahead, end = cache.head_dim / F::pack * F::panel_bytes;
    for (size_t at = 0; at < end; at += F::panel_bytes, left += F::left_words) {
      UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(keys[p] + at + ahead, 0, 2);
      tile.step(left, q_stride, [&](int p) INLINED { return keys[p] + at; });
    }
    tile.write(scores + page * kPanel, kSegment);
  }
  if constexpr (P > 1) score_pages<D, R, P / 2>(cache, visit, page, last, q, q_stride, scores);
}

// Turns a row's scores into weights, in place and in the form that products take.
template <Dtype D>
INLINE void weigh(float* scores, Range vectors, Range seen, float* top_and_sum) {
  Vec tops = splat(-kInfinity);
  const bool masked = seen.first > vectors.first || seen.last < vectors.last;
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    Vec score = load(scores + at);
    if (masked) {
      const Ints key = lane_numbers() + at;
      score = ((key >= seen.first) & (key < seen.last)) ? score : splat(-kInfinity);
      store(scores + at, score);
    }
    tops = larger(score, tops);
  }
  const float top = max_of(tops);
  const Vec shift = splat(top == -kInfinity ? 0 : top);
  Vec sum{};
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    const Vec weight = exp2(load(scores + at) - shift);
    sum += weight;
    Format<D>::put_left(scores, at, weight);
  }
  top_and_sum[0] = top;
  top_and_sum[1] = sum_of(sum);
}

template <Dtype D, int R, int P = panels_for(R)>
INLINE void mix_values(const Cache& cache, const Visit& visit, int panel, const float* weights,
                       States out) {
  using F = Format<D>;
  constexpr int kPageSteps = kPanel / F::pack;
  const int key_bytes = Pages<D>{cache}.key_bytes();
  const size_t step_bytes = cache.width * F::lane_bytes;
  const int first = visit.keys.first / kPanel, last = ceil_div(visit.keys.last, kPanel);
  for (; (panel + P) * kPanel <= cache.width; panel += P) {
    Tile<D, R, P> tile;
    tile.clear();
    const float* left = weights + first * kPageSteps * F::left_words;
    for (int page = first; page < last; ++page) {
      const char* values = visit.pages[page] + key_bytes + panel * F::panel_bytes;
      const char* later = visit.later_pages[page] + panel * F::panel_bytes;
      _Pragma("GCC unroll 1") for (size_t at = 0; at < kPageSteps * step_bytes; at += step_bytes) {
        UNROLL for (int p = 0; p < P; ++p)
            __builtin_prefetch(later + at + p * F::panel_bytes, 0, 2);
        tile.step(left, kSegment, [&](int p) INLINED { return values + at + p * F::panel_bytes; });
        left += F::left_words;
      }
    }
    tile.write(out.data + panel * kPanel, out.stride());
  }
  if constexpr (P > 1) mix_values<D, R, P / 2>(cache, visit, panel, weights, out);
}

template <Dtype D, int R>
__attribute__((noinline)) void attend_tile(const Cache& cache, const Visit& visit, const float* q,
                                           States out) {
  alignas(64) float scores[R * kSegment];
  const int first = visit.keys.first / kPanel, last = ceil_div(visit.keys.last, kPanel);
  score_pages<D, R>(cache, visit, first, last, q, out.stride(), scores);
  for (int r = 0; r < R; ++r) {
    const Range vectors{first * kPanel, last * kPanel};
    weigh<D>(scores + r * kSegment, vectors, visit.seen[r], out[r] + out.width);
  }
  mix_values<D, R>(cache, visit, 0, scores, out);
}

size_t offset_of(const Attention& job, const AttentionTask& task, int row, size_t token_stride) {
  const int token = task.first_token + (task.first_row + row) / job.group;
  const int head = task.head * job.group + (task.first_row + row) % job.group;
  return token * token_stride + size_t(head) * job.cache.head_dim;
}

void finish(const Attention& job, const AttentionTask& task, States states) {
  const int count = job.cache.head_dim;
  for (int row = 0; row < task.rows; ++row) {
    float* out = job.out + offset_of(job, task, row, size_t(job.cache.heads) * job.group * count);
    states.finish(row, count, out);
  }
}

// Writes a page of an FP8 cache as bfloat16, with its scales applied.
INLINE void widen_page(const Cache& cache, const char* page, char* copy) {
  const Pages<Dtype::e4m3> layout{cache};
  const auto* scales = reinterpret_cast<const Fp8Scale*>(page + layout.key_and_value_bytes());
  const int key_bytes = layout.key_bytes(), pair_bytes = 2 * cache.width;
  // A word of keys is two channels of one token, and a word of values one channel of two tokens.
  int16_t key_offsets[2 * kPanel], value_offsets[kPanel];
  for (int token = 0; token < kPanel; ++token) {
    key_offsets[2 * token] = key_offsets[2 * token + 1] = scales[token].bf16_offset();
    value_offsets[token] = scales[kPanel + token].bf16_offset();
  }
  int at = 0;
  while (at < key_bytes) {
    UNROLL for (int token = 0; token < kPanel; token += kLanes, at += 2 * kLanes) {
      store(copy + 2 * at, widen_e4m3(page + at, load<Shorts>(key_offsets + 2 * token)));
    }
  }
  for (int token = 0; token < kPanel; token += 2) {
    const Shorts offsets = (Shorts)(Bits{} + load<uint32_t>(value_offsets + token));
    for (const int end = at + pair_bytes; at < end; at += 2 * kLanes) {
      store(copy + 2 * at, widen_e4m3(page + at, offsets));
    }
  }
}

// Replaces some pages of an FP8 cache with bfloat16 copies.
void widen_pages(const Cache& cache, const char** pages, Range wanted, char* copies) {
  const int values = kPanel * (cache.head_dim + cache.width);
  for (int i = wanted.first; i < wanted.last; ++i, copies += 2 * values) {
    // A page's scales are read first and lie last, where the processor does not fetch ahead.
    __builtin_prefetch(pages[i + 1] + values);
    widen_page(cache, pages[i], copies);
    pages[i] = copies;
  }
}

// The cache holds `Stored`, and the products are those of D.
template <Dtype Stored, Dtype D = Stored>
void attend_rows(const Attention& job, const AttentionTask& task, float* scratch) {
  constexpr int kPages = kSegment / kPanel;
  const Cache& cache = job.cache;
  const States queries{scratch, cache.width};
  const States totals{queries[task.rows], cache.width};
  const States spare{totals[task.rows], cache.width};
  totals.clear(task.rows);
  for (int row = 0; row < task.rows; ++row) {
    const float* q = job.q + offset_of(job, task, row, job.q_stride);
    for (int at = 0; at < cache.head_dim; at += kLanes) {
      const Vec scaled = load_some(q + at, cache.head_dim - at) * (job.scale * kLog2e);
      Format<D>::put_left(queries[row], at, scaled);
    }
  }

  const auto keys_of = [&](int row) {
    const int token = (task.first_row + row) / job.group;
    const int first = job.window ? max(0, task.first_position + token + 1 - job.window) : 0;
    return Range{first, job.horizons[task.first_token + token] + 1};
  };
  const Range all_pages{keys_of(0).first / kPanel, ceil_div(keys_of(task.rows - 1).last, kPanel)};
  const int block_pages = cache.block_size / kPanel, tiles = ceil_div(task.rows, kRows);

  for (int index = 0; index < task.segments; ++index) {
    const int start = (task.first_segment + index) * kSegment;
    const char* pages[2 * kPages];  // This segment's and the next one's.
    for (int i = 0; i < 2 * kPages; ++i) {
      const int page = max(all_pages.first, min(start / kPanel + i, all_pages.last - 1));
      pages[i] =
          Pages<Stored>{cache}.at(task.blocks[page / block_pages], task.head, page % block_pages);
    }
    if constexpr (Stored != D) {
      const int first = start / kPanel;
      const Range wanted{max(0, all_pages.first - first), min(kPages, all_pages.last - first)};
      widen_pages(cache, pages, wanted, reinterpret_cast<char*>(spare[kTileRows]));
    }
    const States partials{task.partials, cache.width};
    if (task.partials) States{partials[index * task.rows], cache.width}.clear(task.rows);

    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, task.rows);
      const int rows = tile_start(tile + 1, tiles, task.rows) - row;
      Visit visit;
      visit.pages = pages;
      visit.later_pages = tile == tiles - 1 ? pages + kPages : pages;
      visit.values_ahead = tile == 0 ? Pages<D>{cache}.key_bytes() : 0;
      for (int r = 0; r < rows; ++r) {
        const Range keys = keys_of(row + r);
        visit.seen[r] = {max(0, keys.first - start), min(kSegment, keys.last - start)};
      }
      visit.keys = {visit.seen[0].first, visit.seen[rows - 1].last};
      if (visit.keys.first >= visit.keys.last) continue;

      const States out{task.partials ? partials[index * task.rows + row] : spare.data, cache.width};
      with_rows(rows,
                [&](auto r) INLINED { attend_tile<D, r.value>(cache, visit, queries[row], out); });
      if (task.partials) continue;
      for (int r = 0; r < rows; ++r) totals.absorb(row + r, out[r]);
    }
  }
  if (!task.partials) finish(job, task, totals);
}

void merge(const Attention& job, const AttentionTask& task, float* scratch) {
  const States totals{scratch, job.cache.width}, partials{task.partials, job.cache.width};
  totals.clear(task.rows);
  for (int i = 0; i < task.segments * task.rows; ++i) totals.absorb(i % task.rows, partials[i]);
  finish(job, task, totals);
}

void attend(const Attention& job, const AttentionTask& task, float* scratch) {
  if (job.cache.type == Dtype::e4m3)
    return attend_rows<Dtype::e4m3, Dtype::bf16>(job, task, scratch);
  with_dtype(job.cache.type, [&](auto d) { attend_rows<d.value>(job, task, scratch); });
}

void store_in_cache(const Cache& cache, int slot, int head, const float* key, const float* value) {
  if (cache.type == Dtype::e4m3) return store_token<Dtype::e4m3>(cache, slot, head, key, value);
  with_dtype(cache.type, [&](auto d) { store_token<d.value>(cache, slot, head, key, value); });
}

}  // namespace
}  // namespace stoker
