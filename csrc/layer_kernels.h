// How caches are stored, and the vector kernels of attention, norms and rotations.
#pragma once

#include "kernels.h"

namespace stoker {

constexpr int kSegment = 256;  // Keys that share one softmax state, cut at absolute positions.

// For each block and head, pages of kPanel tokens. A page holds its keys as
// [head_dim / pack][kPanel][pack], then its values as [kPanel / pack][width][pack].
struct Cache {
  char* data;
  Dtype type;
  int block_size, heads, head_dim;
  int width;  // head_dim, rounded up to whole panels.
};

struct Attention {
  const float* q;
  size_t q_stride;
  float* out;
  Cache cache;
  int group;   // Query heads for each head of the cache.
  int window;  // 0: none.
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

struct LayerKernels {
  void (*store)(const Cache&, int slot, int head, const float* key, const float* value);
  // Both need (2 * rows + kTileRows + kSegment) * (width + kPanel) floats of scratch.
  void (*attend)(const Attention&, const AttentionTask&, float* scratch);
  void (*merge)(const Attention&, const AttentionTask&, float* scratch);
  void (*rms_norm)(const float* x, const float* gain, float eps, int count, float* out);
  void (*silu_mul)(const float* gate, const float* up, int count, float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  void (*rotate)(float* x, const float* cos, const float* sin, int pairs, bool interleaved);
};

}  // namespace stoker
