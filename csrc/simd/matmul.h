// The matmul kernel: some rows of A times some N blocks of a packed matrix, in any weight format.
#pragma once

#include "matmul_fp4.h"
#include "matmul_groupwise.h"
#include "policies.h"
#include "slices.h"

namespace stoker {
namespace {

// Scales an N block's sums if it has a header, and writes them out.
template <class Slices>
INLINE void finish_n_block(const MatmulArgs& args, int first_row, int rows, int n_block,
                           float (*sums)[kBlockN]) {
  const char* scales = Slices::header_bytes ? n_block_at(args.weight, n_block) : nullptr;
  write_sums(args, first_row, rows, n_block, sums, scales);
}

// Loops over K slices and row tiles, with the microkernel of the weight policy W.
template <class W, class Slices>
void matmul_n_block(const MatmulArgs& args, int first_row, int rows, int n_block) {
  alignas(64) float sums[kBlockM][kBlockN];
  alignas(64) char buffer[kSliceBytes];
  const int steps = W::steps(args.weight.inputs), tiles = ceil_div(rows, W::rows);
  const int max_slice_bytes = tiles == 1 ? kSingleTileSliceBytes : kSliceBytes;
  const int slice_steps = ceil_div(steps, ceil_div(steps, max_slice_bytes / W::step_bytes));
  const int prefetches = W::prefetches * kBlockN / kPanel;
  const int prefetch_stride = ceil_div(Slices::stored_step_bytes, prefetches * tiles);
  auto slices = Slices::of(args.weight, n_block);

  for (int first = 0; first < steps; first += slice_steps) {
    const int count = min(slice_steps, steps - first);
    // The tiles divide the prefetching of the next slice among them, so that memory is never idle.
    Prefetch next{slices.stored() + count * Slices::stored_step_bytes, prefetch_stride};
    constexpr bool kDecompresses = __is_same(Slices, CompressedSlices);
    const char* b = buffer;
    if constexpr (!kDecompresses) b = slices.next(count, buffer);
    for (int tile = 0, row = 0, end; tile < tiles; ++tile, row = end) {
      end = tile_end<W::rows>(tile, tiles, rows);
      const float* a = args.x + (first_row + row) * args.x_stride + first * W::a_words;
      dispatch_rows<W::rows>(end - row, [&](auto r) INLINE_LAMBDA {
        if constexpr (kDecompresses) {
          if (tile == 0) {
            return W::template decompressing_microkernel<r.value>(
                a, args.x_stride, slices.steps, buffer, count, first > 0, sums[row], next);
          }
        }
        W::template microkernel<r.value>(a, args.x_stride, b, count, first > 0, sums[row], next);
      });
      next.at += prefetch_stride * count * prefetches;
      // A tile's stores miss the cache, and complete while the next tile is computed.
      if (first + count == steps) {
        finish_n_block<Slices>(args, first_row + row, end - row, n_block, sums + row);
      }
    }
  }
}

// Runs a kernel for one N block on each of a task's.
template <auto Kernel>
void matmul_each(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  for (; n_block * kBlockN < args.weight.last; n_block += n_stride) {
    Kernel(args, first_row, rows, n_block);
  }
}

// Multiplies at most kStreamRows rows by a task's N blocks, taking a short K slice of each in turn.
// A processor that reads in order has one N block in a task, and takes it whole.
template <class W, class Slices>
void matmul_streams(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  constexpr int kSliceSteps = ceil_div(kStreamSliceBytes, Slices::stored_step_bytes);
  alignas(64) float sums[kMaxStreams][kStreamRows][kBlockN];
  alignas(64) char buffer[kSliceSteps * W::step_bytes];
  const int streams = ceil_div(ceil_div(args.weight.last, kBlockN) - n_block, n_stride);
  const int steps = W::steps(args.weight.inputs);
  const int prefetch_stride = ceil_div(Slices::stored_step_bytes, W::prefetches * kBlockN / kPanel);
  // Only AMX needs the buffer.
  const int slice_steps = args.reads_in_order && !kHasAmx ? steps : kSliceSteps;
  const int prefetch_bytes = args.reads_in_order ? kInOrderPrefetchBytes : W::stream_prefetch_bytes;
  Slices slices[kMaxStreams];
  for (int i = 0; i < streams; ++i) slices[i] = Slices::of(args.weight, n_block + i * n_stride);
  dispatch_rows<kStreamRows>(rows, [&](auto r) INLINE_LAMBDA {
    for (int first = 0; first < steps; first += slice_steps) {
      const float* a = args.x + first_row * args.x_stride + first * W::a_words;
      const int count = min(slice_steps, steps - first);
      for (int i = 0; i < streams; ++i) {
        const Prefetch next{slices[i].stored() + prefetch_bytes, prefetch_stride};
        W::template microkernel<r.value>(a, args.x_stride, slices[i].next(count, buffer), count,
                                         first > 0, sums[i][0], next);
      }
    }
  });
  for (int i = 0; i < streams; ++i) {
    finish_n_block<Slices>(args, first_row, rows, n_block + i * n_stride, sums[i]);
  }
}

using MatmulKernel = decltype(MatmulKernels::matmul);

template <class W, class Slices = StoredSlices<W>>
MatmulKernel kernel_of(int rows) {
  return rows <= kStreamRows ? matmul_streams<W, Slices> : matmul_each<matmul_n_block<W, Slices>>;
}

template <class W>
MatmulKernel compressed_kernel(int rows) {
  if constexpr (kHasAmx) {
    return kernel_of<W, DecompressedSlices<W>>(rows);
  } else {
    return rows <= kStreamRows ? matmul_streams<CompressedWeights, CompressedSlices>
                               : matmul_each<matmul_n_block<W, CompressedSlices>>;
  }
}

// The kernel that converts float weights to float32 first, or null if they are used as they are.
MatmulKernel widening_kernel(const PackedMatrix& weight) {
  if (weight.type == Dtype::f16) {
    return matmul_each<matmul_n_block<WidenedWeights<Dtype::f16>, WidenedSlices<Dtype::f16>>>;
  }
  if (weight.type != Dtype::bf16 || kRoundsToBf16) return nullptr;
  using W = WidenedWeights<Dtype::bf16>;
  return weight.n_block_offsets ? matmul_each<matmul_n_block<W, WidenedCompressedSlices>>
                                : matmul_each<matmul_n_block<W, WidenedSlices<Dtype::bf16>>>;
}

template <class F>
MatmulKernel integer_kernel(int rows) {
  using Few = FewRowWeights<F>;
  if (rows <= Few::rows) return kernel_of<Few, StoredSlices<Few, F::header_bytes>>(rows);
  using Many = ManyRowWeights<Unpacked<F>>;
  if constexpr (F::decode_registers == 0) {
    return matmul_each<matmul_n_block<Many, StoredSlices<Many, F::header_bytes>>>;
  } else {
    return matmul_each<matmul_n_block<Many, UnpackedSlices<F>>>;
  }
}

template <Fp4 Format>
MatmulKernel fp4_kernel(const QuantSpec& spec, int rows) {
  return spec.weight_only ? matmul_each<matmul_fp4_weight_only<Format>>
                          : integer_kernel<Fp4Blocks<Format>>(rows);
}

// The kernel for a matrix that has no segments.
MatmulKernel kernel_for(const PackedMatrix& weight, int rows) {
  if (weight.spec.fp4 == Fp4::nvfp4) return fp4_kernel<Fp4::nvfp4>(weight.spec, rows);
  if (weight.spec.fp4 == Fp4::mxfp4) return fp4_kernel<Fp4::mxfp4>(weight.spec, rows);
  if (weight.spec.group_size) return matmul_each<matmul_groupwise>;
  if (weight.bits == 8) return integer_kernel<Int8Blocks>(rows);
  if (weight.bits == 5) return integer_kernel<AffineBlocks<5>>(rows);
  if (weight.bits == 4) return integer_kernel<AffineBlocks<4>>(rows);
  if (kWidensWeights && rows >= kMinRowsToWiden) {
    if (const MatmulKernel kernel = widening_kernel(weight)) return kernel;
  }
  if (weight.n_block_offsets) return compressed_kernel<Bf16Weights>(rows);
  if (weight.type == Dtype::bf16) return kernel_of<Bf16Weights>(rows);
  if (weight.type == Dtype::f16) return kernel_of<FloatWeights<Dtype::f16>>(rows);
  return kernel_of<FloatWeights<Dtype::f32>>(rows);
}

// How activations are quantized for a matrix of integers or FP4.
struct ActivationFormat {
  void (*quantize)(const float* x, int count, float* row);
  int block_words;

  template <class F>
  static ActivationFormat of() {
    return {quantize_activations<F>, sizeof(typename F::Activations) / 4};
  }
  static ActivationFormat of(const PackedMatrix& weight) {
    if (weight.spec.fp4 == Fp4::nvfp4) return of<Fp4Blocks<Fp4::nvfp4>>();
    if (weight.spec.fp4 == Fp4::mxfp4) return of<Fp4Blocks<Fp4::mxfp4>>();
    if (weight.spec.group_size) return weight.bits == 8 ? of<StoredInt8Blocks>() : of<Int4Blocks>();
    if (weight.bits == 8) return of<Int8Blocks>();
    return weight.bits == 5 ? of<AffineBlocks<5>>() : of<AffineBlocks<4>>();
  }
};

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
  const int blocks = ceil_div(weight.inputs, kQuantBlock);
  if (weight.bits) return blocks * ActivationFormat::of(weight).block_words;
  return kRoundsToBf16 && weight.type == Dtype::bf16 ? blocks * kQuantBlock / 2 : 0;
}

void prepare_a(const PackedMatrix& weight, const float* x, float* row) {
  const auto [quantize, block_words] = ActivationFormat::of(weight);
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
        quantize(block, count, row + at / kQuantBlock * block_words);
      }
    }
  } else if (weight.bits) {
    quantize(x, weight.inputs, row);
  } else {
    for (int at = 0; at < round_up(weight.inputs, kQuantBlock); at += kLanes) {
      store(row + at / 2, to_bf16(load_partial(x + at, weight.inputs - at)));
    }
  }
}

void matmul(const MatmulArgs& args, int first_row, int rows, int n_block, int n_stride) {
  if (!args.weight.segments) {
    kernel_for(args.weight, rows)(args, first_row, rows, n_block, n_stride);
    return release_tiles();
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
