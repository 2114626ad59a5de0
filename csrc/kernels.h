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

constexpr int kPanel = 16;    // Outputs that lie side by side: channels, or a page of keys.
constexpr int kGroup = 64;    // Channels of a weight matrix that are stored together.
constexpr int kTileRows = 6;  // The most rows that any instruction set holds in registers.

// Internal linkage, so that the linker cannot pick a copy built for a wider instruction set.
namespace {
constexpr int bytes_of(Dtype type) { return type == Dtype::f32 ? 4 : type == Dtype::e4m3 ? 1 : 2; }
// Inputs that lie together in a lane. Two bfloat16 fill a word, as the dot instruction wants.
constexpr int pack_of(Dtype type) { return type == Dtype::bf16 || type == Dtype::e4m3 ? 2 : 1; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
}  // namespace

struct MatrixKernels;
struct LayerKernels;
struct SamplingKernels;

// One instruction set's table for each job.
struct Kernels {
  const MatrixKernels& matrices;
  const LayerKernels& layers;
  const SamplingKernels& sampling;
};

}  // namespace stoker
