// The contract between the drivers, which split work among threads, and the vector kernels,
// which are compiled once for each instruction set.
//
// Activations are float32. Weights and the cache are stored so that a vector lane is one output:
// each result is then a single chain of additions, whatever the batch, tiling or thread count.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

enum class Dtype : int { f32, bf16, f16, e4m3 };  // The last is for caches only.

constexpr int kPanel = 16;     // Outputs that lie side by side: channels, or a page of keys.
constexpr int kGroup = 64;     // Channels of a weight matrix that are stored together.
constexpr int kSegment = 256;  // Keys that share one softmax state, cut at absolute positions.
constexpr int kTileRows = 6;   // The most rows that any instruction set holds in registers.
constexpr int kMatmulRows = 96;
// Inputs that share a scale in integer products. With one scale a row, outliers cost 4% of
// perplexity.
constexpr int kBlock = 32;
constexpr int kLeftBlockWords = 20;
constexpr float kOffsetUnit = 4;

// Internal linkage, so that the linker cannot pick a copy built for a wider instruction set.
namespace {
constexpr int bytes_of(Dtype type) { return type == Dtype::f32 ? 4 : type == Dtype::e4m3 ? 1 : 2; }
// Inputs that lie together in a lane. Two bfloat16 fill a word, as the dot instruction wants.
constexpr int pack_of(Dtype type) { return type == Dtype::bf16 || type == Dtype::e4m3 ? 2 : 1; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
}  // namespace

// A run of groups of kGroup outputs. In floats, a group is [inputs / pack][kGroup][pack].
//
// In integers it is kGroup float scales and then blocks of kBlock inputs. A block of int8 is
// [8][kGroup][4] bytes u, and a weight is scale * (u - 128). A block of int4 is [4][kGroup][4]
// bytes, whose low nibbles are four inputs and whose high nibbles the next four, then kGroup int8
// steps and kGroup int8 offsets; a weight is scale * ((step + 128) * (u - 8) + offset *
// kOffsetUnit).
struct Matrix {
  char* data;
  Dtype type;
  int bits;  // 8, 4, or 0 for floats of that type.
  int outputs, inputs;
};

namespace {
constexpr int block_bytes(int bits) { return kGroup * (bits == 8 ? kBlock : kBlock / 2 + 2); }
constexpr size_t group_bytes(const Matrix& m) {
  if (!m.bits) return size_t(kGroup) * m.inputs * bytes_of(m.type);
  return 4 * kGroup + size_t(ceil_div(m.inputs, kBlock)) * block_bytes(m.bits);
}
}  // namespace

struct Matmul {
  const float* x;  // Or what `prepare_left` made of it.
  size_t x_stride;
  Matrix weight;
  const float* bias;  // May be null.
  float* out;
};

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

struct Kernels {
  // Fills rows of one panel from [blocks * kBlock][kPanel] floats. Needs 2 * kPanel floats of
  // scratch for each block.
  void (*quantize)(const float* columns, int first, int count, const Matrix&, float* scratch);
  // The size of a left row in the form that this matrix's products take, or 0 if that is floats.
  int (*left_words)(const Matrix&);
  void (*prepare_left)(const Matrix&, const float* x, float* row);
  void (*matmul)(const Matmul&, int first_row, int rows, int group);
  void (*store)(const Cache&, int slot, int head, const float* key, const float* value);
  // Both need (2 * rows + kTileRows + kSegment) * (width + kPanel) floats of scratch.
  void (*attend)(const Attention&, const AttentionTask&, float* scratch);
  void (*merge)(const Attention&, const AttentionTask&, float* scratch);
  void (*rms_norm)(const float* x, const float* gain, float eps, int count, float* out);
  void (*silu_mul)(const float* gate, const float* up, int count, float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  void (*rotate)(float* x, const float* cos, const float* sin, int pairs, bool interleaved);
  // NaN if any value is.
  float (*maximum)(const float* x, int count);
  // Sums exp((x - shift) * scale), and keeps the terms if `out` is set.
  double (*exp_sum)(const float* x, int count, float shift, float scale, float* out);
};

}  // namespace stoker
