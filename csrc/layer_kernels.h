// How caches are stored, and the vector kernels of attention, recurrence, norms and rotations.
#pragma once

#include "kernels.h"

namespace stoker {

constexpr int kSegment = 256;        // Keys that share one softmax state, cut at fixed positions.
constexpr int kLatentSegment = 128;  // The same for latent rows, which must stay in L2 as floats.
constexpr int kStrip = 32;           // Columns of a recurrent state that stay in L1 together.

enum class Activation : int { silu, gelu, sigmoid };

namespace {
// An FP8 cache has two scales for each head or latent row of a token. See fp8_scale.h.
constexpr int scale_bytes(Dtype type) { return type == Dtype::e4m3 ? 2 : 0; }
}  // namespace

// For each block and head, pages of kPanel tokens. A page holds its keys as
// [head_dim / pack][kPanel][pack], then its values as [kPanel / pack][width][pack].
// In FP8, the scales of its keys follow, and then those of its values.
struct Cache {
  char* data;
  Dtype type;
  int block_size, heads, head_dim;
  int width;  // head_dim, rounded up to whole panels. An indexer has no values, and so 0.
};

struct Attention {
  const float* q;
  size_t q_stride;
  float* out;
  Cache cache;
  const int32_t* horizons;  // For each token, the last position that it sees.
  int group;                // Query heads for each head of the cache.
  int window;               // 0: none.
  float scale;
};

// Some rows of one sequence and one cached head. Row r is token r / group, query head r % group.
struct AttentionTask {
  const int32_t* blocks;
  int first_token;     // The sequence's first row of the batch...
  int first_position;  // ...and its position.
  int head;
  int first_row, rows;
  int first_segment, segments;
  // If set, each segment's [rows][width + kPanel] states go here and `merge` finishes the task.
  float* partials;
};

// A row for each token: `rank` values that are both key and value, then `rope` more of the key.
// In FP8, a scale for each of the two parts follows the row.
struct LatentCache {
  char* data;
  Dtype type;
  int block_size, rank, rope;
  int width;  // Of a stored row: whole pairs of panels.
};

namespace {
constexpr size_t row_bytes(const LatentCache& cache) {
  return cache.width * bytes_of(cache.type) + scale_bytes(cache.type);
}
}  // namespace

// One token's heads against some rows.
struct LatentTask {
  const float* q;  // [heads / kPanel][rank + rope][kPanel], scaled.
  int heads, keys;
  const char* rows[kLatentSegment];
  float* states;  // [heads][round_up(rank, kPanel) + kPanel]
};

// A slot holds the last taps - 1 inputs of each channel, and then each value head's state as
// [strips][key_dim][kStrip]. The channels are all queries, then all keys, then all values.
struct StateCache {
  float* data;
  int key_heads, value_heads, key_dim, value_dim, taps;
};

struct LayerKernels {
  void (*store)(const Cache&, int slot, int head, const float* key, const float* value);
  // Both need (2 * rows + kTileRows + kSegment) * (width + kPanel) floats of scratch.
  void (*attend)(const Attention&, const AttentionTask&, float* scratch);
  void (*merge)(const Attention&, const AttentionTask&, float* scratch);
  // Scores keys [first, first + kSegment) of one token, as far as the page of `last`.
  // Needs heads * round_up(head_dim, kPanel) floats of scratch.
  void (*index)(const Cache&, const int32_t* blocks, int first, int last, const float* q,
                const float* weights, int heads, float* scores, float* scratch);
  // Needs kLatentSegment * (width + round_up(heads, kPanel)) + width floats of scratch.
  void (*attend_latent)(const LatentCache&, const LatentTask&, float* scratch);
  // Finishes one head from its states, which lie `stride` apart. Needs one state of scratch.
  void (*merge_latent)(const float* states, size_t stride, int count, int rank, float* out,
                       float* scratch);
  // SiLU of the sum of inputs[i] * weights[i * stride].
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps,
                   int count, float* out);
  // One token's update of one strip. `from` may be `to`.
  void (*delta_step)(const float* from, const float* q, const float* k, int key_dim, const float* v,
                     int columns, float decay, float strength, float* to, float* out);
  void (*rms_norm)(const float* x, const float* gain, float eps, int count, float* out);
  void (*layer_norm)(const float* x, const float* gain, const float* bias, float eps, int count,
                     float* out);
  void (*normalise)(float* x, int count, float length);
  // `times` may be null.
  void (*activate)(Activation, const float* x, const float* times, int count, float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  // x * factor, plus `base` if that is set.
  void (*scale)(const float* x, float factor, const float* base, int count, float* out);
  void (*rotate)(float* x, const float* cos, const float* sin, int pairs, bool interleaved);
};

}  // namespace stoker
