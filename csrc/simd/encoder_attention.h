// An encoder's attention: some queries of one head over their whole sequence, with no KV cache.
//
// The task packs the keys and values that it needs. A row's scores are all at hand, so its softmax
// is not an online one.
#pragma once

#include "../layer_kernels.h"
#include "tile.h"
#include "vec_math.h"

namespace stoker {
namespace {

// With D = bf16 the operands are rounded to bfloat16, for the processor's dot instruction.
template <Dtype D>
class EncoderAttention {
 public:
  EncoderAttention(const EncoderAttentionTask& task, float* scratch)
      : task_(task),
        width_(round_up(task.spec.head_dim, kPanel)),
        packed_(visible_keys(task.first, task.last)) {
    const size_t num_keys = packed_.last - packed_.first;
    score_stride_ = num_keys | kPanel;  // An odd number of cache lines.
    keys_ = scratch;
    values_ = keys_ + num_keys * width_ / kInterleave;
    queries_ = values_ + num_keys * width_ / kInterleave;
    sums_ = queries_ + kEncoderQueryRows * width_;
    scores_ = sums_ + kEncoderQueryRows * width_;
    bias_ = scores_ + kEncoderQueryRows * score_stride_;
  }

  void run() {
    pack_keys();
    pack_values();
    if (task_.spec.relative_bias) expand_bias();
    for (int first = task_.first; first < task_.last; first += kEncoderQueryRows) {
      attend(first, min(kEncoderQueryRows, task_.last - first));
    }
  }

 private:
  using F = TileFormat<D>;
  static constexpr int kInterleave = F::interleave;
  static constexpr int kPanels = panels_for(kTileRows);
  static constexpr int kKeysInL1 = 128;  // Whose values all row tiles read before the next.
  static constexpr int kExpRows = kRegisters == 32 ? 3 : 1;  // That `exp2_each` takes together.
  static_assert(kEncoderQueryRows % kTileRows == 0 && kTileRows % kExpRows == 0);

  struct Range {
    int first, last;
  };

  // The keys that any of these queries attends to, in whole panels.
  Range visible_keys(int first_query, int last_query) const {
    const int window = task_.spec.window ? task_.spec.window : task_.length;
    return {max(0, first_query - window) / kPanel * kPanel,
            round_up(min(task_.length, last_query + window), kPanel)};
  }

  // Part of a head, which is zero beyond its end.
  INLINE Vec load_head(const float* head, int at) const {
    return load_partial(head + at, task_.spec.head_dim - at);
  }

  // As [panel][step][kPanel] words.
  void pack_keys() {
    const int steps = width_ / kInterleave;
    for (int key = packed_.first; key < packed_.last; ++key) {
      // A key past the end is masked, so any will do.
      const float* head = task_.k + min(key, task_.length - 1) * task_.stride;
      const int index = key - packed_.first;
      float* to = keys_ + size_t(index / kPanel) * steps * kPanel + index % kPanel;
      for (int at = 0; at < width_; at += kLanes, to += kLanes / kInterleave * kPanel) {
        float words[kLanes];
        F::store_a(words, 0, load_head(head, at));
        UNROLL for (int i = 0; i < kLanes / kInterleave; ++i) {
          store(to + i * kPanel, load<uint32_t>(words + i));
        }
      }
    }
  }

  // As [panel of columns][step][kPanel] words.
  void pack_values() {
    const int steps = (packed_.last - packed_.first) / kInterleave;
    const auto value = [&](int key, int at) INLINE_LAMBDA {
      return load_head(task_.v + min(key, task_.length - 1) * task_.stride, at);
    };
    for (int step = 0, key = packed_.first; step < steps; ++step, key += kInterleave) {
      for (int at = 0; at < width_; at += kLanes) {
        float* to = values_ + (size_t(at / kPanel) * steps + step) * kPanel + at % kPanel;
        if constexpr (F::uses_dot) {
          const Halves even = to_bf16(value(key, at)), odd = to_bf16(value(key + 1, at));
          store(to, load_halves(&even) | load_halves(&odd) << 16);
        } else {
          store(to, value(key, at));
        }
      }
    }
  }

  // The bias at every distance from a query to a packed key, from the lowest on.
  void expand_bias() {
    const int reach = task_.spec.reach;
    const float* by_distance = task_.spec.relative_bias + task_.head * (2 * reach + 1) + reach;
    float* to = bias_;
    for (int distance = lowest_distance(); distance < packed_.last - task_.first; ++distance) {
      *to++ = by_distance[max(-reach, min(distance, reach))] * kLog2e;
    }
  }
  int lowest_distance() const { return packed_.first - (task_.last - 1); }

  void attend(int first, int rows) {
    const Range keys = visible_keys(first, first + rows);
    const int num_keys = keys.last - keys.first, offset = keys.first - packed_.first;
    const int head_steps = width_ / kInterleave;
    const int tile_rows = round_up(rows, kTileRows);  // The extra ones repeat the last query.
    const float scale = kLog2e / __builtin_sqrtf(task_.spec.head_dim);
    for (int row = 0; row < tile_rows; ++row) {
      const float* head = task_.q + (first + min(row, rows - 1)) * task_.stride;
      for (int at = 0; at < width_; at += kLanes) {
        F::store_a(queries_ + row * width_, at, load_head(head, at) * scale);
      }
    }
    multiply({queries_, size_t(width_)}, tile_rows,
             {keys_ + size_t(offset) * head_steps, size_t(head_steps) * kPanel}, num_keys / kPanel,
             head_steps, {scores_, score_stride_}, false);

    // A vector for each row, and then a lane for each.
    constexpr int kPaddedRows = round_up(kEncoderQueryRows, kLanes);
    Vec partial[kPaddedRows];
    float largest[kPaddedRows], inverse_sums[kPaddedRows];
    for (int row = 0; row < tile_rows; ++row) {
      bias_and_mask(scores_ + row * score_stride_, first + min(row, rows - 1), keys);
    }
    for (int row = 0; row < tile_rows; row += kTileRows) {
      find_maxima(scores_ + row * score_stride_, num_keys, partial + row);
    }
    for (int row = tile_rows; row < round_up(tile_rows, kLanes); ++row) partial[row] = splat(1);
    for (int row = 0; row < tile_rows; row += kLanes) {
      store(largest + row, reduce_each(partial + row, [](Vec a, Vec b) INLINE_LAMBDA {
              return max_skip_nan(a, b);
            }));
    }
    for (int row = 0; row < tile_rows; row += kExpRows) {
      UNROLL for (int i = 0; i < kExpRows; ++i) prefetch_next_head(first + row + i);
      exponentiate(scores_ + row * score_stride_, score_stride_, num_keys, largest + row,
                   partial + row);
    }
    for (int row = 0; row < tile_rows; row += kLanes) {
      store(inverse_sums + row,
            1.0f / reduce_each(partial + row, [](Vec a, Vec b) INLINE_LAMBDA { return a + b; }));
    }

    const size_t panel_stride = size_t(packed_.last - packed_.first) / kInterleave * kPanel;
    for (int at = 0; at < num_keys; at += kKeysInL1) {
      multiply({scores_ + at / kInterleave, score_stride_}, tile_rows,
               {values_ + size_t(offset + at) / kInterleave * kPanel, panel_stride},
               width_ / kPanel, min(kKeysInL1, num_keys - at) / kInterleave,
               {sums_, size_t(width_)}, at > 0);
    }
    for (int row = 0; row < rows; ++row) {
      float* out = task_.out + (first + row) * task_.out_stride;
      for_each_vector(task_.spec.head_dim, [&](int at, int count) INLINE_LAMBDA {
        store_partial(out + at, count, load(sums_ + row * width_ + at) * inverse_sums[row]);
      });
    }
  }

  INLINE void bias_and_mask(float* scores, int query, Range keys) const {
    const int count = keys.last - keys.first;
    if (task_.spec.relative_bias) {
      const float* bias = bias_ + (keys.first - query - lowest_distance());
      for (int at = 0; at < count; at += kLanes) {
        store(scores + at, load(scores + at) + load(bias + at));
      }
    }
    const int window = task_.spec.window ? task_.spec.window : task_.length;
    const int first = query - window - keys.first;
    const int last = min(task_.length, query + window + 1) - keys.first;
    const auto mask = [&](int at) INLINE_LAMBDA {
      const Ints index = lane_indices() + at;
      const Ints is_visible = (index >= first) & (index < last);
      store(scores + at, is_visible ? load(scores + at) : splat(-kInfinity));
    };
    for (int at = 0; at < first; at += kLanes) mask(at);
    for (int at = last / kLanes * kLanes; at < count; at += kLanes) mask(at);
  }

  // The largest scores of kTileRows rows, by lane.
  INLINE void find_maxima(const float* scores, int count, Vec* maxima) const {
    Vec largest[kTileRows];
    UNROLL for (Vec& each : largest) each = splat(-kInfinity);
    for (int at = 0; at < count; at += kLanes) {
      UNROLL for (int i = 0; i < kTileRows; ++i) {
        largest[i] = max_skip_nan(load(scores + i * score_stride_ + at), largest[i]);
      }
    }
    UNROLL for (int i = 0; i < kTileRows; ++i) maxima[i] = largest[i];
  }

  // Replaces the scores of kExpRows rows with their weights, as rows of A, and sums those by lane.
  static __attribute__((noinline)) void exponentiate(float* scores, size_t stride, int count,
                                                     const float* largest, Vec* totals) {
    Vec sums[kExpRows] = {};
    for (int at = 0; at < count; at += kLanes) {
      Vec weights[kExpRows];
      UNROLL for (int i = 0; i < kExpRows; ++i) weights[i] =
          load(scores + i * stride + at) - largest[i];
      exp2_each(weights);
      UNROLL for (int i = 0; i < kExpRows; ++i) {
        sums[i] += weights[i];
        F::store_a(scores + i * stride, at, weights[i]);
      }
    }
    UNROLL for (int i = 0; i < kExpRows; ++i) totals[i] = sums[i];
  }

  // A thread's next task is mostly the next head.
  INLINE void prefetch_next_head(int token) const {
    for (int at = 0; at < task_.spec.head_dim; at += kPanel) {
      const ptrdiff_t offset = token * task_.stride + task_.next_head + at;
      __builtin_prefetch(task_.q + offset);
      __builtin_prefetch(task_.k + offset);
      __builtin_prefetch(task_.v + offset);
      __builtin_prefetch(task_.out + token * task_.out_stride + task_.spec.head_dim + at);
    }
  }

  struct Strided {
    float* data;
    size_t stride;  // Between rows, or for B between panels.
  };

  // out = A * B, or out += A * B, for whole row tiles.
  static void multiply(Strided a, int rows, Strided b, int panels, int steps, Strided out,
                       bool accumulate) {
    for (int panel = 0; panel < panels; panel += kPanels) {
      dispatch_rows<kPanels>(panels - panel, [&](auto p) INLINE_LAMBDA {
        multiply_panels<p.value>(a, rows, {b.data + panel * b.stride, b.stride}, steps,
                                 {out.data + panel * kPanel, out.stride}, accumulate);
      });
    }
  }

  template <int P>
  static __attribute__((noinline)) void multiply_panels(Strided a, int rows, Strided b, int steps,
                                                        Strided out, bool accumulate) {
    if (steps <= 0) __builtin_unreachable();  // As in FloatWeights, for GCC's register allocation.
    for (int row = 0; row < rows; row += kTileRows) {
      float* sums = out.data + row * out.stride;
      Tile<D, kTileRows, P> tile;
      tile.resume(sums, accumulate, out.stride);
      const float *inputs = a.data + row * a.stride, *words = b.data;
      for (int step = 0; step < steps; ++step, ++inputs, words += kPanel) {
        tile.step(inputs, a.stride, [&](int p) INLINE_LAMBDA {
          return reinterpret_cast<const char*>(words + p * b.stride);
        });
      }
      tile.write(sums, out.stride);
    }
  }

  const EncoderAttentionTask task_;
  const int width_;  // Of a head, in whole panels.
  const Range packed_;
  size_t score_stride_;
  float *keys_, *values_, *queries_, *sums_, *scores_, *bias_;
};

void attend_encoder(const EncoderAttentionTask& task, float* scratch) {
  if constexpr (kHasBf16Dot) {
    if (task.may_round) return EncoderAttention<Dtype::bf16>(task, scratch).run();
  }
  EncoderAttention<Dtype::f32>(task, scratch).run();
}

}  // namespace
}  // namespace stoker
