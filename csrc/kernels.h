// The contract between the drivers (csrc/*.cpp), which split an operation into tasks for threads,
// and the vector kernels (csrc/simd), which are compiled once for each instruction set.
//
// Activations are float32. Weights and the KV cache are packed so that a vector lane holds one
// output. Each output is then a single chain of additions, and has the same bits whatever the
// batch, the tiling or the thread count.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker {

enum class Dtype : int { f32, bf16, f16, e4m3 };  // e4m3 (FP8) is for caches only.

constexpr int kPanel = 16;       // Outputs stored side by side: channels, or the keys of one page.
constexpr int kBlockN = 64;      // Output channels of a weight matrix that are stored together.
constexpr int kMaxTileRows = 6;  // The tallest register tile of any instruction set.

// A float matrix whose blocks of kBlockN columns may lie apart. By default it is row-major.
struct BlockedView {
  float* data;
  size_t row_stride;
  size_t block_stride = kBlockN;
};

// Internal linkage, so that the linker cannot pick a copy built for a wider instruction set.
namespace {
constexpr int bytes_of(Dtype type) { return type == Dtype::f32 ? 4 : type == Dtype::e4m3 ? 1 : 2; }
// How many consecutive inputs (along K) share a lane. The bfloat16 dot instruction reads two from
// each 32-bit word.
constexpr int k_interleave(Dtype type) {
  return type == Dtype::bf16 || type == Dtype::e4m3 ? 2 : 1;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr float* element_at(const BlockedView& view, int row, int column) {
  return view.data + row * view.row_stride + column / kBlockN * view.block_stride +
         column % kBlockN;
}
}  // namespace

struct MatmulKernels;
struct LayerKernels;
struct ProgramKernels;
struct SamplingKernels;
struct LoraKernels;

// The function tables of one instruction set.
struct Kernels {
  const MatmulKernels& matmul;
  const LayerKernels& layers;
  const ProgramKernels& program;
  const SamplingKernels& sampling;
  const LoraKernels& lora;
};

}  // namespace stoker
