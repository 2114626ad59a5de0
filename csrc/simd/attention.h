// Paged attention for decode and prefill alike, with the same bits either way.
//
// Keys are split into KV segments at fixed positions. Each segment starts from an empty softmax
// state, and the states are merged from left to right. A masked key has a weight of exactly zero
// and a stored value is always finite, so it does not matter which masked keys a tile reads.
#pragma once

#include "../layer_kernels.h"
#include "fp8.h"
#include "softmax.h"
#include "tile.h"
#include "vec_math.h"

namespace stoker {
namespace {

// Address arithmetic for the pages of a KV cache.
template <Dtype D>
struct PageLayout {
  const KvCache& cache;

  int key_bytes() const { return kPanel * cache.head_dim * bytes_of(D); }
  int key_and_value_bytes() const { return kPanel * (cache.head_dim + cache.width) * bytes_of(D); }
  char* at(int block, int head, int page_in_block) const {
    const size_t bytes = key_and_value_bytes() + kPanel * scale_bytes(D);
    const size_t page = (size_t(block) * cache.heads + head) * (cache.block_size / kPanel);
    return cache.data + (page + page_in_block) * bytes;
  }
};

template <Dtype D>
void store_token(const KvCache& cache, int slot, int head, const float* key, const float* value) {
  using S = Scalar<D>;
  constexpr int interleave = k_interleave(D);
  const PageLayout<D> pages{cache};
  char* page = pages.at(slot / cache.block_size, head, slot % cache.block_size / kPanel);
  const int token = slot % kPanel;
  auto* keys = reinterpret_cast<typename S::Stored*>(page) + token * interleave;
  auto* values = reinterpret_cast<typename S::Stored*>(page + pages.key_bytes()) +
                 token / interleave * cache.width * interleave + token % interleave;
  float key_factor = 1, value_factor = 1;
  if constexpr (D == Dtype::e4m3) {
    auto* scales = reinterpret_cast<Fp8Scale*>(page + pages.key_and_value_bytes());
    scales[token] = Fp8Scale::of(key, cache.head_dim);
    scales[kPanel + token] = Fp8Scale::of(value, cache.head_dim);
    key_factor = scales[token].inverse();
    value_factor = scales[kPanel + token].inverse();
  }
  bool all_finite = true;
  for (int i = 0; i < cache.head_dim; ++i) {
    keys[i / interleave * kPanel * interleave + i % interleave] =
        S::from_float(key[i] * key_factor);
    if (!value) continue;
    const auto stored = S::from_float(value[i] * value_factor);
    const bool finite = __builtin_fabsf(S::to_float(stored)) < kInfinity;
    values[i * interleave] = finite ? stored : 0;
    all_finite &= finite;
  }
  // A non-finite value is stored as 0 with a NaN key. Zero times NaN is NaN, so a NaN value would
  // reach rows that mask it, whereas a NaN key does not.
  if (!all_finite) keys[0] = S::from_float(__builtin_nanf(""));
}

struct Range {
  int first, last;  // Half open.
};

// The keys of one KV segment that one tile of query rows reads. Keys and pages are counted from the
// start of the segment.
struct KeyRange {
  const char* const* pages;
  const char* const* prefetch_pages;  // The pages to prefetch, or `pages` if another tile does so.
  int values_prefetch_bytes;          // The prefetch distance from keys to values, or 0.
  Range keys;                         // The keys that any of the rows attends to.
  Range visible[kMaxTileRows];        // The keys that each row attends to.
};

// S = Q K^T, for R rows and pages [page, last).
template <Dtype D, int R, int P = panels_for(R)>
INLINE void matmul_qk(const KvCache& cache, const KeyRange& range, int page, int last,
                      const float* q, int q_stride, float* scores) {
  using F = TileFormat<D>;
  for (; page + P <= last; page += P) {
    const char* keys[P];
    UNROLL for (int p = 0; p < P; ++p) keys[p] = range.pages[page + p];
    Tile<D, R, P> tile;
    tile.clear();
    const float* a = q;
    const size_t ahead = range.values_prefetch_bytes;
    const size_t end = cache.head_dim / F::interleave * F::panel_bytes;
    for (size_t at = 0; at < end; at += F::panel_bytes, a += F::a_words) {
      UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(keys[p] + at + ahead, 0, 2);
      tile.step(a, q_stride, [&](int p) INLINE_LAMBDA { return keys[p] + at; });
    }
    tile.write(scores + page * kPanel, kKvSegment);
  }
  if constexpr (P > 1) matmul_qk<D, R, P / 2>(cache, range, page, last, q, q_stride, scores);
}

// S = cap * tanh(S / cap) for one row, in place.
void cap_scores(float* scores, Range vectors, float cap) {
  const float inverse = 1 / cap;
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    store(scores + at, tanh(load(scores + at) * inverse) * cap);
  }
}

// P = exp2(S - max) for one row, in place and in the A format of D. Also writes the row's maximum
// and the sum of its weights.
template <Dtype D>
INLINE void softmax_row(float* scores, Range vectors, Range visible, float* max_and_sum) {
  Vec maxima = splat(-kInfinity);
  const bool masked = visible.first > vectors.first || visible.last < vectors.last;
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    Vec score = load(scores + at);
    if (masked) {
      const Ints key = lane_indices() + at;
      score = ((key >= visible.first) & (key < visible.last)) ? score : splat(-kInfinity);
      store(scores + at, score);
    }
    maxima = max_skip_nan(score, maxima);
  }
  const float row_max = reduce_max(maxima);
  const Vec shift = splat(row_max == -kInfinity ? 0 : row_max);
  Vec sum{};
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    const Vec weight = exp2(load(scores + at) - shift);
    sum += weight;
    TileFormat<D>::store_a(scores, at, weight);
  }
  max_and_sum[0] = row_max;
  max_and_sum[1] = reduce_sum(sum);
}

// O = P V, for R rows and the value panels from `panel` on.
template <Dtype D, int R, int P = panels_for(R)>
INLINE void matmul_pv(const KvCache& cache, const KeyRange& range, int panel, const float* weights,
                      SoftmaxState out) {
  using F = TileFormat<D>;
  constexpr int kPageSteps = kPanel / F::interleave;
  const int key_bytes = PageLayout<D>{cache}.key_bytes();
  const size_t step_bytes = cache.width * F::lane_bytes;
  const int first = range.keys.first / kPanel, last = ceil_div(range.keys.last, kPanel);
  for (; (panel + P) * kPanel <= cache.width; panel += P) {
    Tile<D, R, P> tile;
    tile.clear();
    const float* a = weights + first * kPageSteps * F::a_words;
    for (int page = first; page < last; ++page) {
      const char* values = range.pages[page] + key_bytes + panel * F::panel_bytes;
      const char* prefetch = range.prefetch_pages[page] + panel * F::panel_bytes;
      _Pragma("GCC unroll 1") for (size_t at = 0; at < kPageSteps * step_bytes; at += step_bytes) {
        UNROLL for (int p = 0; p < P; ++p) {
          __builtin_prefetch(prefetch + at + p * F::panel_bytes, 0, 2);
        }
        tile.step(a, kKvSegment,
                  [&](int p) INLINE_LAMBDA { return values + at + p * F::panel_bytes; });
        a += F::a_words;
      }
    }
    tile.write(out.data + panel * kPanel, out.stride());
  }
  if constexpr (P > 1) matmul_pv<D, R, P / 2>(cache, range, panel, weights, out);
}

// Computes the softmax states of R query rows over one KV segment. Like the scores, `softcap` is
// in base 2.
template <Dtype D, int R>
__attribute__((noinline)) void attend_tile(const KvCache& cache, const KeyRange& range,
                                           const float* q, float softcap, SoftmaxState out) {
  alignas(64) float scores[R * kKvSegment];
  const int first = range.keys.first / kPanel, last = ceil_div(range.keys.last, kPanel);
  matmul_qk<D, R>(cache, range, first, last, q, out.stride(), scores);
  for (int r = 0; r < R; ++r) {
    const Range vectors{first * kPanel, last * kPanel};
    if (softcap != 0) cap_scores(scores + r * kKvSegment, vectors, softcap);
    softmax_row<D>(scores + r * kKvSegment, vectors, range.visible[r], out[r] + out.width);
  }
  matmul_pv<D, R>(cache, range, 0, scores, out);
}

int query_head_of(const AttentionArgs& args, const AttentionTask& task, int row) {
  return task.head * args.queries_per_kv + (task.first_row + row) % args.queries_per_kv;
}

// The offset of a task's row within the queries or the output.
size_t offset_of(const AttentionArgs& args, const AttentionTask& task, int row,
                 size_t token_stride) {
  const int token = task.first_token + (task.first_row + row) / args.queries_per_kv;
  return token * token_stride + size_t(query_head_of(args, task, row)) * args.cache.head_dim;
}

// Normalizes a task's softmax states, and writes its output.
void write_output(const AttentionArgs& args, const AttentionTask& task, SoftmaxState states) {
  const int count = args.cache.head_dim;
  for (int row = 0; row < task.rows; ++row) {
    float* out = args.out +
                 offset_of(args, task, row, size_t(args.cache.heads) * args.queries_per_kv * count);
    if (args.sinks) states.add_sink(row, args.sinks[query_head_of(args, task, row)] * kLog2e);
    states.normalize(row, count, out);
  }
}

// Writes a page of an FP8 cache as bfloat16, with its scales applied.
INLINE void dequantize_page(const KvCache& cache, const char* page, char* copy) {
  const PageLayout<Dtype::e4m3> layout{cache};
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
void dequantize_pages(const KvCache& cache, const char** pages, Range wanted, char* copies) {
  const int values = kPanel * (cache.head_dim + cache.width);
  for (int i = wanted.first; i < wanted.last; ++i, copies += 2 * values) {
    // A page's scales are read first but stored last, where the hardware does not prefetch.
    __builtin_prefetch(pages[i + 1] + values);
    dequantize_page(cache, pages[i], copies);
    pages[i] = copies;
  }
}

// Runs one task. The cache holds `Stored`, and the matmuls use the format of D.
template <Dtype Stored, Dtype D = Stored>
void attend_rows(const AttentionArgs& args, const AttentionTask& task, float* scratch) {
  constexpr int kPages = kKvSegment / kPanel;
  const KvCache& cache = args.cache;
  const SoftmaxState queries{scratch, cache.width};
  const SoftmaxState totals{queries[task.rows], cache.width};
  const SoftmaxState tile_states{totals[task.rows], cache.width};
  totals.clear(task.rows);
  for (int row = 0; row < task.rows; ++row) {
    const float* q = args.q + offset_of(args, task, row, args.q_stride);
    for (int at = 0; at < cache.head_dim; at += kLanes) {
      const Vec scaled = load_partial(q + at, cache.head_dim - at) * (args.scale * kLog2e);
      TileFormat<D>::store_a(queries[row], at, scaled);
    }
  }

  const auto visible_keys = [&](int row) {
    const int token = (task.first_row + row) / args.queries_per_kv;
    const int first = window_start(args, task.first_position + token);
    return Range{first, args.last_visible[task.first_token + token] + 1};
  };
  const Range all_pages{visible_keys(0).first / kPanel,
                        ceil_div(visible_keys(task.rows - 1).last, kPanel)};
  const int block_pages = cache.block_size / kPanel, tiles = ceil_div(task.rows, kTileRows);

  for (int index = 0; index < task.segments; ++index) {
    const int start = (task.first_segment + index) * kKvSegment;
    const char* pages[2 * kPages];  // This segment's and the next one's.
    for (int i = 0; i < 2 * kPages; ++i) {
      const int page = max(all_pages.first, min(start / kPanel + i, all_pages.last - 1));
      pages[i] = PageLayout<Stored>{cache}.at(task.blocks[page / block_pages], task.head,
                                              page % block_pages);
    }
    if constexpr (Stored != D) {
      const int first = start / kPanel;
      const Range wanted{max(0, all_pages.first - first), min(kPages, all_pages.last - first)};
      dequantize_pages(cache, pages, wanted, reinterpret_cast<char*>(tile_states[kMaxTileRows]));
    }
    const SoftmaxState partials{task.partials, cache.width};
    if (task.partials) SoftmaxState{partials[index * task.rows], cache.width}.clear(task.rows);

    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, task.rows);
      const int rows = tile_start(tile + 1, tiles, task.rows) - row;
      KeyRange range;
      range.pages = pages;
      range.prefetch_pages = tile == tiles - 1 ? pages + kPages : pages;
      range.values_prefetch_bytes = tile == 0 ? PageLayout<D>{cache}.key_bytes() : 0;
      for (int r = 0; r < rows; ++r) {
        const Range keys = visible_keys(row + r);
        range.visible[r] = {max(0, keys.first - start), min(kKvSegment, keys.last - start)};
      }
      range.keys = {range.visible[0].first, range.visible[rows - 1].last};
      if (range.keys.first >= range.keys.last) continue;

      const SoftmaxState out{task.partials ? partials[index * task.rows + row] : tile_states.data,
                             cache.width};
      dispatch_rows(rows, [&](auto r) INLINE_LAMBDA {
        attend_tile<D, r.value>(cache, range, queries[row], args.softcap * kLog2e, out);
      });
      if (task.partials) continue;
      for (int r = 0; r < rows; ++r) totals.merge_from(row + r, out[r]);
    }
  }
  if (!task.partials) write_output(args, task, totals);
}

// Merges a split task's partial states from left to right.
void merge(const AttentionArgs& args, const AttentionTask& task, float* scratch) {
  const SoftmaxState totals{scratch, args.cache.width}, partials{task.partials, args.cache.width};
  totals.clear(task.rows);
  for (int i = 0; i < task.segments * task.rows; ++i) totals.merge_from(i % task.rows, partials[i]);
  write_output(args, task, totals);
}

void attend(const AttentionArgs& args, const AttentionTask& task, float* scratch) {
  if (args.cache.type == Dtype::e4m3) {
    return attend_rows<Dtype::e4m3, Dtype::bf16>(args, task, scratch);
  }
  dispatch_dtype(args.cache.type, [&](auto d) { attend_rows<d.value>(args, task, scratch); });
}

void store_kv(const KvCache& cache, int slot, int head, const float* key, const float* value) {
  if (cache.type == Dtype::e4m3) return store_token<Dtype::e4m3>(cache, slot, head, key, value);
  dispatch_dtype(cache.type, [&](auto d) { store_token<d.value>(cache, slot, head, key, value); });
}

}  // namespace
}  // namespace stoker
