// The cache layouts, and the table of kernels for attention, recurrent layers, norms, activations
// and RoPE.
#pragma once

#include "kernels.h"

namespace stoker {

// Attention splits the keys into KV segments at fixed positions, as in split-KV FlashAttention.
// Each segment has its own softmax state.
constexpr int kKvSegment = 256;
// MLA's segments are shorter, since their rows must stay in L2 as floats.
constexpr int kMlaSegment = 128;
// Columns of a recurrent state that stay in L1 together.
constexpr int kStateStrip = 32;

enum class Activation : int { silu, gelu, sigmoid, gelu_erf, relu, tanh };

namespace {
// Bytes of scales for one head, or one MLA row, of a token. An FP8 cache has two: see fp8_scale.h.
constexpr int scale_bytes(Dtype type) { return type == Dtype::e4m3 ? 2 : 0; }
}  // namespace

// A paged KV cache. For each block and head, it has pages of kPanel tokens. A page holds its keys
// as [head_dim / interleave][kPanel][interleave], then its values as [kPanel /
// interleave][width][interleave]. In FP8, the scales of its keys follow, and then those of its
// values.
struct KvCache {
  char* data;
  Dtype type;
  int block_size, heads, head_dim;
  int width;  // Of a value: head_dim rounded up to whole panels, or 0 in an indexer's cache.
};

struct AttentionArgs {
  const float* q;
  size_t q_stride;
  float* out;
  KvCache cache;
  const int32_t* last_visible;  // For each token, the last position that it attends to.
  int queries_per_kv;           // Query heads for each KV head.
  int window;                   // The sliding window, or 0 for none.
  bool is_chunked;              // Whether the window starts at a multiple of its size.
  float scale;
  float softcap;       // Or 0 for none.
  const float* sinks;  // A logit for each query head, or null.
};

namespace {
// The first position to which the token at `position` attends.
constexpr int window_start(const AttentionArgs& args, int position) {
  if (!args.window || position < args.window) return 0;
  return args.is_chunked ? position - position % args.window : position + 1 - args.window;
}
}  // namespace

constexpr int kAttentionTaskRows = 16 * kMaxTileRows;  // They read a KV segment while it is in L2.

// One token of the batch, in a list where sequences with a common prefix are adjacent.
struct QueryToken {
  const int32_t* blocks;  // Its sequence's block table.
  int index;              // Its row in the batch.
  int position;
  int shared_segments;  // How many leading KV segments it reads from the previous token's blocks.
};

// Some query rows of one KV head. Row r is token r / queries_per_kv, query head r % queries_per_kv.
struct AttentionTask {
  const QueryToken* tokens;
  int head;
  int first_row, rows;
  int first_segment, segments;
  // If set, each segment's softmax states ([rows][width + kPanel]) are written here, and `merge`
  // finishes the task.
  float* partials;
};

// The cache of multi-head latent attention. A token's row has `kv_lora_rank` values that are both
// key and value, then `rope_dim` more of the key. In FP8, a scale for each of the two parts follows
// the row.
struct MlaCache {
  char* data;
  Dtype type;
  int block_size, kv_lora_rank, rope_dim;
  int width;  // Of a stored row: whole pairs of panels.
};

namespace {
constexpr size_t row_bytes(const MlaCache& cache) {
  return cache.width * bytes_of(cache.type) + scale_bytes(cache.type);
}
}  // namespace

// All heads of one token, against one segment of cache rows.
struct MlaTask {
  const float* q;  // [heads / kPanel][kv_lora_rank + rope_dim][kPanel], already scaled.
  int heads, keys;
  const char* rows[kMlaSegment];
  float* states;  // The softmax states: [heads][round_up(kv_lora_rank, kPanel) + kPanel].
};

// The recurrent state of a gated delta net. A slot holds the conv state (the last conv_kernel_size
// - 1 inputs of each channel), and then each value head's state as
// [strips][head_k_dim][kStateStrip]. The channels are all queries, then all keys, then all values.
struct RecurrentCache {
  float* data;
  int num_k_heads, num_v_heads, head_k_dim, head_v_dim, conv_kernel_size;
};

// The state of a causal convolution. A slot is [kernel_size - 1][channels], oldest first.
struct ConvCache {
  float* data;
  int channels, kernel_size;
};

// The state of linear attention. A slot is [columns][head_k_dim], where a column is one value
// channel of one value head.
struct LinearAttentionCache {
  float* data;
  int num_k_heads, num_v_heads, head_k_dim, head_v_dim;
};

// One token's update of a tile: some consecutive columns of a state, which share a key head.
struct LinearAttentionStep {
  int first_column, columns, head_k_dim, head_v_dim;
  bool decay_per_channel;
  const float* from;  // The tile before the token. It may equal `to`.
  float* to;
  bool is_non_temporal;       // Whether to bypass the cache. The columns are then whole panels.
  const float *q, *k;         // Of the key head.
  const float* v;             // Of the tile's columns, as is `out`.
  const float *decay, *beta;  // Of all value heads. `beta` may be null.
  float* out;
};

constexpr int kEncoderQueryRows = 24;  // Whose scores an encoder's attention holds at a time.

struct EncoderAttentionSpec {
  int num_heads, head_dim;
  int window;                  // The greatest distance from a query to a key, or 0 for any.
  const float* relative_bias;  // [num_heads][2 * reach + 1], or null.
  int reach;
};

// One head of the queries [first, last) of a sequence. Pointers are to that head of its first
// token.
struct EncoderAttentionTask {
  EncoderAttentionSpec spec;
  int head;
  const float *q, *k, *v;
  size_t stride;
  ptrdiff_t next_head;  // From each of the three to the next head's, for prefetching.
  int length, first, last;
  float* out;
  size_t out_stride;
  bool may_round;  // Whether the products may be in bfloat16.
};

namespace {
// Packed keys and values, the queries, sums and scores of some rows, and the bias by distance.
constexpr size_t scratch_floats(const EncoderAttentionTask& task) {
  const size_t keys = round_up(task.length, kPanel), width = round_up(task.spec.head_dim, kPanel);
  return 2 * keys * width + kEncoderQueryRows * (2 * width + keys + kPanel) + 2 * keys;
}
}  // namespace

struct LayerKernels {
  // Writes one token's key and value for one head. `value` is null for an indexer.
  void (*store_kv)(const KvCache&, int slot, int head, const float* key, const float* value);
  // `attend` and `merge` need (2 * rows + kMaxTileRows + kKvSegment) * (width + kPanel) floats of
  // scratch. `attend` prefetches for `next`, the task that its thread will probably take next.
  void (*attend)(const AttentionArgs&, const AttentionTask&, const AttentionTask& next,
                 float* scratch);
  void (*merge)(const AttentionArgs&, const AttentionTask&, float* scratch);
  // Computes one token's indexer scores for keys [first, first + kKvSegment), up to the page that
  // holds `last`. Needs heads * round_up(head_dim, kPanel) floats of scratch.
  void (*indexer_scores)(const KvCache&, const int32_t* blocks, int first, int last, const float* q,
                         const float* weights, int heads, float* scores, float* scratch);
  // Needs kMlaSegment * (width + round_up(heads, kPanel)) + width floats of scratch.
  void (*attend_mla)(const MlaCache&, const MlaTask&, float* scratch);
  // Merges one head's softmax states, which are `stride` apart. Needs one state of scratch.
  void (*merge_mla)(const float* states, size_t stride, int count, int kv_lora_rank, float* out,
                    float* scratch);
  // The sum of inputs[i] * weights[i * stride].
  void (*causal_conv1d)(const float* const* inputs, const float* weights, size_t stride,
                        int kernel_size, int count, float* out);
  void (*linear_attention_step)(const LinearAttentionStep&);
  // SiLU of `causal_conv1d`.
  void (*causal_conv1d_silu)(const float* const* inputs, const float* weights, size_t stride,
                             int conv_kernel_size, int count, float* out);
  // Updates one strip of the state with one token. `from` may equal `to`. The strip at `ahead` is
  // prefetched while this one is written.
  void (*gated_delta_step)(const float* from, const float* q, const float* k, int head_k_dim,
                           const float* v, int columns, float decay, float beta, float* to,
                           bool is_non_temporal, const float* ahead, float* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int count,
                     float* out);
  // Scales `x` in place to this Euclidean length.
  void (*l2_normalize)(float* x, int count, float length);
  // `multiplier` may be null.
  void (*activate)(Activation, const float* x, const float* multiplier, int count, float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  // x * factor, plus `base` if that is set.
  void (*scale)(const float* x, float factor, const float* base, int count, float* out);
  void (*apply_rope)(float* x, const float* cos, const float* sin, int pairs, bool interleaved);
  void (*attend_encoder)(const EncoderAttentionTask&, float* scratch);
};

}  // namespace stoker
