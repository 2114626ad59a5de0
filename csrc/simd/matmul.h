// The matmul kernel: some rows of A times some N blocks of a packed matrix, in any weight format.
#pragma once

#include "matmul_float.h"
#include "matmul_fp4.h"
#include "matmul_groupwise.h"
#include "matmul_int.h"

namespace stoker {
namespace {

// Loops over K slices and row tiles, with the microkernel of the weight policy W.
template <class W>
void matmul_n_block(const MatmulArgs& args, int first_row, int rows, int n_block) {
  alignas(64) float sums[kBlockM][kBlockN];
  const int steps = W::steps(args.weight.inputs), tiles = ceil_div(rows, W::rows);
  const char* header = n_block_at(args.weight, n_block);
  const bool streaming = tiles == 1 && W::is_single_pass(rows);
  const int slices = streaming ? 1 : ceil_div(steps, kSliceBytes / W::step_bytes);
  const int slice_steps = ceil_div(steps, slices);
  const int prefetches = W::prefetches * kBlockN / kPanel;

  for (int first = 0; first < steps; first += slice_steps) {
    const int count = min(slice_steps, steps - first);
    const char* b = header + W::header_bytes + size_t(first) * W::step_bytes;
    // The tiles divide the prefetching of the next slice among them, so that memory is never idle.
    const char* ahead = b + (streaming ? kPrefetchBytes : count * W::step_bytes);
    const int prefetch_stride = ceil_div(W::step_bytes, prefetches * tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* a = args.x + (first_row + row) * args.x_stride + first * W::a_words;
      const Prefetch next{ahead + tile * prefetch_stride * count * prefetches, prefetch_stride};
      dispatch_rows<W::rows>(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINE_LAMBDA {
        W::template microkernel<r.value>(a, args.x_stride, b, count, first > 0, sums[row], next);
      });
    }
  }

  if (W::header_bytes) scale_channels(header, rows, sums);
  write_sums(args, first_row, rows, n_block, sums);
}

// Runs a kernel for one N block on each of a task's.
template <auto Kernel>
void matmul_each(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  for (; n_block * kBlockN < args.weight.last; n_block += n_stride) {
    Kernel(args, first_row, rows, n_block);
  }
}

// Multiplies a few rows by a task's N blocks, taking a short K slice of each in turn.
template <class W>
void matmul_streams(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  const int streams = ceil_div(ceil_div(args.weight.last, kBlockN) - n_block, n_stride);
  if (streams == 1 || rows > W::stream_rows) {
    return matmul_each<matmul_n_block<W>>(args, first_row, rows, n_block, n_stride);
  }
  constexpr int kSliceSteps = ceil_div(kStreamSliceBytes, W::step_bytes);
  alignas(64) float sums[kMaxStreams][W::stream_rows][kBlockN];
  const int steps = W::steps(args.weight.inputs);
  const char* headers = n_block_at(args.weight, n_block);
  const size_t stream_stride = n_stride * n_block_bytes(args.weight);
  const int prefetch_stride = ceil_div(W::step_bytes, W::prefetches * kBlockN / kPanel);
  dispatch_rows<W::stream_rows>(rows, [&](auto r) INLINE_LAMBDA {
    for (int first = 0; first < steps; first += kSliceSteps) {
      const float* a = args.x + first_row * args.x_stride + first * W::a_words;
      const char* b = headers + W::header_bytes + size_t(first) * W::step_bytes;
      for (int stream = 0; stream < streams; ++stream, b += stream_stride) {
        const Prefetch next{b + kStreamSliceBytes, prefetch_stride};
        W::template microkernel<r.value>(a, args.x_stride, b, min(kSliceSteps, steps - first),
                                         first > 0, sums[stream][0], next);
      }
    }
  });
  for (int stream = 0; stream < streams; ++stream) {
    if (W::header_bytes) scale_channels(headers + stream * stream_stride, rows, sums[stream]);
    write_sums(args, first_row, rows, n_block + stream * n_stride, sums[stream]);
  }
}

using MatmulKernel = decltype(MatmulKernels::matmul);

template <Fp4 Format>
MatmulKernel fp4_kernel(const QuantSpec& spec) {
  return spec.weight_only ? matmul_each<matmul_fp4_weight_only<Format>>
                          : matmul_streams<Fp4Weights<Format>>;
}

// The kernel for a matrix that has no segments.
MatmulKernel kernel_for(const PackedMatrix& weight) {
  if (weight.spec.fp4 == Fp4::nvfp4) return fp4_kernel<Fp4::nvfp4>(weight.spec);
  if (weight.spec.fp4 == Fp4::mxfp4) return fp4_kernel<Fp4::mxfp4>(weight.spec);
  if (weight.spec.group_size) return matmul_each<matmul_groupwise>;
  if (weight.bits == 8) return matmul_streams<IntegerWeights<8>>;
  if (weight.bits == 4) return matmul_streams<IntegerWeights<4>>;
  MatmulKernel kernel = nullptr;
  dispatch_dtype(weight.type, [&](auto d) { kernel = matmul_streams<FloatWeights<d.value>>; });
  return kernel;
}

int a_words(const PackedMatrix& weight);

// The words that one segment takes of a prepared row of A, in whole cache lines.
int segment_a_words(const PackedMatrix& segment) {
  const int words = a_words(segment);
  return round_up(words ? words : segment.inputs, kPanel);
}

int a_words(const PackedMatrix& weight) {
  if (weight.segments) {
    int words = 0;
    for (int i = 0; i < weight.segments; ++i) words += segment_a_words(segments_of(weight)[i]);
    return words;
  }
  if (weight.spec.weight_only) return weight.spec.act_order ? weight.inputs : 0;
  if (weight.bits) return ceil_div(weight.inputs, kQuantBlock) * kActivationBlockWords;
  return kHasBf16Dot && weight.type == Dtype::bf16 ? weight.inputs / 2 : 0;
}

void prepare_a(const PackedMatrix& weight, const float* x, float* row) {
  const auto quantize = weight.spec.fp4 == Fp4::nvfp4   ? quantize_for_fp4<Fp4::nvfp4>
                        : weight.spec.fp4 == Fp4::mxfp4 ? quantize_for_fp4<Fp4::mxfp4>
                        : weight.bits == 8              ? quantize_activations<8>
                                                        : quantize_activations<4>;
  if (weight.segments) {
    for (int i = 0; i < weight.segments; row += segment_a_words(segments_of(weight)[i++])) {
      prepare_a(segments_of(weight)[i], x, row);
    }
  } else if (!a_words(weight)) {
    __builtin_memcpy(row, x, sizeof(float) * weight.inputs);
  } else if (weight.spec.act_order) {
    const int32_t* perm = perm_of(weight);
    for (int at = 0; at < weight.inputs; at += kQuantBlock) {
      float block[kQuantBlock];
      float* gathered = weight.spec.weight_only ? row + at : block;
      const int count = min(kQuantBlock, weight.inputs - at);
      for (int i = 0; i < count; ++i) gathered[i] = x[perm[at + i]];
      if (!weight.spec.weight_only) {
        quantize(block, count, row + at / kQuantBlock * kActivationBlockWords);
      }
    }
  } else if (weight.bits) {
    quantize(x, weight.inputs, row);
  } else {
    for (int at = 0; at < weight.inputs; at += kLanes) {
      TileFormat<Dtype::bf16>::store_a(row, at, load_partial(x + at, weight.inputs - at));
    }
  }
}

void matmul(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  if (!args.weight.segments) {
    return kernel_for(args.weight)(args, first_row, rows, n_block, n_stride);
  }
  MatmulArgs part = args;
  for (int i = 0; i < args.weight.segments; ++i, part.x += segment_a_words(part.weight)) {
    part.weight = segments_of(args.weight)[i];
    while (n_block < part.weight.first / kBlockN) n_block += n_stride;
    if (n_block * kBlockN < part.weight.last) matmul(part, first_row, rows, n_block, n_stride);
  }
}

}  // namespace
}  // namespace stoker
