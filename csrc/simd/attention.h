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
__attribute__((noinline)) void matmul_qk(const KvCache& cache, const KeyRange& range, int page,
                                         int last, const float* q, int q_stride, float* scores) {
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

// Sets the scores of one row that lie outside `visible` to minus infinity.
void mask_scores(float* scores, Range vectors, Range visible) {
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    const Ints key = lane_indices() + at;
    const Ints is_visible = (key >= visible.first) & (key < visible.last);
    store(scores + at, is_visible ? load(scores + at) : splat(-kInfinity));
  }
}

// P = exp2(S - max) for R rows, in place and in the A format of D. Also writes each row's maximum
// and the sum of its weights. Rows go side by side, since each is a chain of dependent operations.
template <Dtype D, int R>
INLINE void softmax_rows(float* scores, Range vectors, SoftmaxState out) {
  Vec maxima[R];
  UNROLL for (Vec& each : maxima) each = splat(-kInfinity);
  for (int at = vectors.first; at < vectors.last; at += kLanes) {
    UNROLL for (int r = 0; r < R; ++r) {
      maxima[r] = max_skip_nan(load(scores + r * kKvSegment + at), maxima[r]);
    }
  }
  float shifts[R];
  UNROLL for (int r = 0; r < R; ++r) {
    const float row_max = out[r][out.width] = reduce_max(maxima[r]);
    shifts[r] = row_max == -kInfinity ? 0 : row_max;
  }
  // Fewer registers hold the constants of exp2, and the sum of only one row.
  constexpr int kTogether = kRegisters == 32 ? R : 1;
  for (int first = 0; first < R; first += kTogether) {
    Vec sums[kTogether] = {};
    for (int at = vectors.first; at < vectors.last; at += kLanes) {
      UNROLL for (int i = 0; i < kTogether; ++i) {
        float* row = scores + (first + i) * kKvSegment;
        const Vec weight = exp2(load(row + at) - splat(shifts[first + i]));
        sums[i] += weight;
        TileFormat<D>::store_a(row, at, weight);
      }
    }
    UNROLL for (int i = 0; i < kTogether; ++i) out[first + i][out.width + 1] = reduce_sum(sums[i]);
  }
}

// O = P V, for R rows and the value panels from `panel` on. It prefetches as many bytes of keys as
// it reads of values, from `offset` in the page `prefetch` on. Memory is fastest when read in
// order.
template <Dtype D, int R, int P = panels_for(R)>
__attribute__((noinline)) void matmul_pv(const KvCache& cache, const KeyRange& range, int panel,
                                         const float* weights, SoftmaxState out,
                                         const char* const* prefetch, int offset) {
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
      Prefetch next{*prefetch + offset, F::panel_bytes};
      offset += P * kPageSteps * F::panel_bytes;
      if (offset >= int(kPageSteps * step_bytes)) offset -= kPageSteps * step_bytes, ++prefetch;
      _Pragma("GCC unroll 1") for (int step = 0; step < kPageSteps; ++step) {
        next.fetch<P>();
        tile.step(a, kKvSegment, [&](int p) INLINE_LAMBDA { return values + p * F::panel_bytes; });
        a += F::a_words;
        values += step_bytes;
      }
    }
    tile.write(out.data + panel * kPanel, out.stride());
  }
  if constexpr (P > 1) matmul_pv<D, R, P / 2>(cache, range, panel, weights, out, prefetch, offset);
}

// Computes the softmax states of R query rows over one KV segment. Like the scores, `softcap` is
// in base 2.
template <Dtype D, int R>
__attribute__((noinline)) void attend_tile(const KvCache& cache, const KeyRange& range,
                                           const float* q, float softcap, SoftmaxState out) {
  alignas(64) float scores[R * kKvSegment];
  const int first = range.keys.first / kPanel, last = ceil_div(range.keys.last, kPanel);
  matmul_qk<D, R>(cache, range, first, last, q, out.stride(), scores);
  const Range vectors{first * kPanel, last * kPanel};
  for (int r = 0; r < R; ++r) {
    const Range visible = range.visible[r];
    if (softcap != 0) cap_scores(scores + r * kKvSegment, vectors, softcap);
    if (visible.first > vectors.first || visible.last < vectors.last) {
      mask_scores(scores + r * kKvSegment, vectors, visible);
    }
  }
  softmax_rows<D, R>(scores, vectors, out);
  matmul_pv<D, R>(cache, range, 0, scores, out, range.prefetch_pages + first, 0);
}

const QueryToken& token_of(const AttentionArgs& args, const AttentionTask& task, int row) {
  return task.tokens[(task.first_row + row) / args.queries_per_kv];
}

int query_head_of(const AttentionArgs& args, const AttentionTask& task, int row) {
  return task.head * args.queries_per_kv + (task.first_row + row) % args.queries_per_kv;
}

// The offset of a task's row within the queries or the output.
size_t offset_of(const AttentionArgs& args, const AttentionTask& task, int row,
                 size_t token_stride) {
  const int token = token_of(args, task, row).index;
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

// A task's scratch memory, and what it knows of each row.
struct TaskState {
  SoftmaxState queries, totals, tile_states;
  Range visible[kAttentionTaskRows];        // The positions that each row attends to.
  int shared_segments[kAttentionTaskRows];  // With the previous row.
};

// The pages of one KV segment that some rows read from the same blocks.
struct SegmentPages {
  static constexpr int kPages = kKvSegment / kPanel;
  Range rows;
  int segment;
  Range wanted;                   // It may be empty.
  const char* pages[kPages + 1];  // Outside `wanted` they repeat, and are only prefetched.

  // Finds the pages that hold these positions, of a cache of type D.
  template <Dtype D>
  void locate(const KvCache& cache, const int32_t* blocks, int head, Range positions) {
    const int first_page = segment * kPages, block_pages = cache.block_size / kPanel;
    wanted = {max(0, positions.first / kPanel - first_page),
              min(kPages, ceil_div(positions.last, kPanel) - first_page)};
    int block = (first_page + wanted.first) / block_pages;
    int page = (first_page + wanted.first) % block_pages;
    const char* at = cache.data;
    for (int i = 0; i <= kPages; pages[i++] = at) {
      if (i < wanted.first || i >= wanted.last) continue;
      at = PageLayout<D>{cache}.at(blocks[block], head, page);
      if (++page == block_pages) page = 0, ++block;
    }
  }
};

// Attends to one KV segment, and prefetches the keys of the next. The cache holds `Stored`, and the
// matmuls use the format of D.
template <Dtype Stored, Dtype D>
void attend_segment(const AttentionArgs& args, const AttentionTask& task, const TaskState& state,
                    SegmentPages& current, const SegmentPages& next) {
  const KvCache& cache = args.cache;
  const Range rows = current.rows;
  const int segment = current.segment, start = segment * kKvSegment;
  const char** pages = current.pages;
  if constexpr (Stored != D) {
    dequantize_pages(cache, pages, current.wanted,
                     reinterpret_cast<char*>(state.tile_states[kMaxTileRows]));
  }
  const SoftmaxState partials{task.partials, cache.width};
  const int tiles = ceil_div(rows.last - rows.first, kTileRows);
  for (int tile = 0, row = rows.first; tile < tiles; ++tile) {
    const int count = rows.first + tile_start(tile + 1, tiles, rows.last - rows.first) - row;
    KeyRange range;
    range.pages = pages;
    range.prefetch_pages = tile == tiles - 1 ? next.pages : pages;
    range.values_prefetch_bytes = tile == 0 ? PageLayout<D>{cache}.key_bytes() : 0;
    for (int r = 0; r < count; ++r) {
      const Range keys = state.visible[row + r];
      range.visible[r] = {max(0, keys.first - start), min(kKvSegment, keys.last - start)};
    }
    range.keys = {range.visible[0].first, range.visible[count - 1].last};
    if (range.keys.first < range.keys.last) {
      const int partial = (segment - task.first_segment) * task.rows + row;
      const SoftmaxState out{task.partials ? partials[partial] : state.tile_states.data,
                             cache.width};
      dispatch_rows(count, [&](auto r) INLINE_LAMBDA {
        attend_tile<D, r.value>(cache, range, state.queries[row], args.softcap * kLog2e, out);
      });
      for (int r = 0; r < count && !task.partials; ++r) state.totals.merge_from(row + r, out[r]);
    }
    row += count;
  }
}

// Runs one task.
template <Dtype Stored, Dtype D = Stored>
void attend_rows(const AttentionArgs& args, const AttentionTask& task,
                 const AttentionTask& next_task, float* scratch) {
  const KvCache& cache = args.cache;
  TaskState state;
  state.queries = {scratch, cache.width};
  state.totals = {state.queries[task.rows], cache.width};
  state.tile_states = {state.totals[task.rows], cache.width};
  if (task.partials) {
    SoftmaxState{task.partials, cache.width}.clear(task.segments * task.rows);
  } else {
    state.totals.clear(task.rows);
  }
  const QueryToken* previous = nullptr;
  for (int row = 0; row < task.rows; ++row) {
    const QueryToken& token = token_of(args, task, row);
    state.visible[row] = {window_start(args, token.position), args.last_visible[token.index] + 1};
    state.shared_segments[row] = &token == previous ? __INT_MAX__ : token.shared_segments;
    previous = &token;
    const float* q = args.q + offset_of(args, task, row, args.q_stride);
    for (int at = 0; at < cache.head_dim; at += kLanes) {
      const Vec scaled = load_partial(q + at, cache.head_dim - at) * (args.scale * kLog2e);
      TileFormat<D>::store_a(state.queries[row], at, scaled);
    }
  }

  // Rows are taken in runs that share the segment's blocks. After the last, `following` is the
  // start of the next task.
  const int end = task.first_segment + task.segments;
  const auto find = [&](SegmentPages& found, int segment, int first) {
    int last = first + 1;
    while (last < task.rows && segment < state.shared_segments[last]) ++last;
    found.rows = {first, last};
    found.segment = segment;
    found.locate<Stored>(cache, token_of(args, task, first).blocks, task.head,
                         {state.visible[first].first, state.visible[last - 1].last});
  };
  SegmentPages both[2], *current = both, *following = both + 1;
  find(*current, task.first_segment, 0);
  for (bool is_last = false; !is_last;) {
    const int segment = current->segment + (current->rows.last == task.rows);
    is_last = segment == end;
    if (is_last) {
      const QueryToken& token = token_of(args, next_task, 0);
      following->segment = next_task.first_segment;
      following->locate<Stored>(cache, token.blocks, next_task.head,
                                {window_start(args, token.position), token.position + 1});
    } else {
      find(*following, segment, current->rows.last % task.rows);
    }
    attend_segment<Stored, D>(args, task, state, *current, *following);
    following = current;
    current = both + (current == both);
  }
  if (!task.partials) write_output(args, task, state.totals);
}

// Merges a split task's partial states from left to right.
void merge(const AttentionArgs& args, const AttentionTask& task, float* scratch) {
  const SoftmaxState totals{scratch, args.cache.width}, partials{task.partials, args.cache.width};
  totals.clear(task.rows);
  for (int i = 0; i < task.segments * task.rows; ++i) totals.merge_from(i % task.rows, partials[i]);
  write_output(args, task, totals);
}

void attend(const AttentionArgs& args, const AttentionTask& task, const AttentionTask& next,
            float* scratch) {
  if (args.cache.type == Dtype::e4m3) {
    return attend_rows<Dtype::e4m3, Dtype::bf16>(args, task, next, scratch);
  }
  dispatch_dtype(args.cache.type, [&](auto d) { attend_rows<d.value>(args, task, next, scratch); });
}

void store_kv(const KvCache& cache, int slot, int head, const float* key, const float* value) {
  if (cache.type == Dtype::e4m3) return store_token<Dtype::e4m3>(cache, slot, head, key, value);
  dispatch_dtype(cache.type, [&](auto d) { store_token<d.value>(cache, slot, head, key, value); });
}

}  // namespace
}  // namespace stoker
