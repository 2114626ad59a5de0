// The sources from which a matmul takes the K slices of one N block, in order.
//
// `next(steps, buffer)` gives a slice in the form that the weight policy W reads. `stored()` is
// where the following slice begins in memory, and `stored_step_bytes` the size of a step there.
#pragma once

#include "bf16_compression.h"
#include "matmul_float.h"
#include "matmul_int.h"

namespace stoker {
namespace {

// Weights that are stored as W reads them, after a header of this size.
template <class W, int HeaderBytes = 0>
struct StoredSlices {
  static constexpr int header_bytes = HeaderBytes, stored_step_bytes = W::step_bytes;
  const char* at;

  static StoredSlices of(const PackedMatrix& m, int n_block) {
    return {n_block_at(m, n_block) + header_bytes};
  }
  const char* stored() const { return at; }
  INLINE const char* next(int steps, char*) {
    const char* slice = at;
    at += size_t(steps) * stored_step_bytes;
    return slice;
  }
};

// Quant blocks of the format F, converted to Unpacked<F>.
template <class F>
struct UnpackedSlices {
  static constexpr int header_bytes = F::header_bytes, stored_step_bytes = F::step_bytes;
  const char* at;

  static UnpackedSlices of(const PackedMatrix& m, int n_block) {
    return {n_block_at(m, n_block) + header_bytes};
  }
  const char* stored() const { return at; }
  __attribute__((noinline)) const char* next(int steps, char* buffer) {
    for (int step = 0; step < steps; ++step, at += stored_step_bytes) {
      unpack_block<F>(at, buffer + step * Unpacked<F>::step_bytes);
    }
    return buffer;
  }
};

// Compressed bfloat16 as it is. The microkernel moves the cursor.
struct CompressedSlices {
  static constexpr int header_bytes = 0, stored_step_bytes = kCompressedStepBytes;
  CompressedSteps steps;

  static CompressedSlices of(const PackedMatrix& m, int n_block) {
    return {CompressedSteps::of(m, n_block)};
  }
  const char* stored() const { return steps.at; }
  CompressedSteps& next(int, char*) { return steps; }
};

// Writes pairs of bfloat16 weights as two steps of float32.
INLINE void store_widened(float* out, Bits pairs) {
  store(out, even_bf16(pairs));
  store(out + kBlockN, odd_bf16(pairs));
}

// 16-bit weights of type D, converted to float32.
template <Dtype D>
struct WidenedSlices : StoredSlices<FloatWeights<D>> {
  static WidenedSlices of(const PackedMatrix& m, int n_block) { return {{n_block_at(m, n_block)}}; }
  __attribute__((noinline)) const char* next(int steps, char* buffer) {
    const char* from = StoredSlices<FloatWeights<D>>::next(steps, buffer);
    auto* out = reinterpret_cast<float*>(buffer);
    for (int step = 0; step < steps; ++step, out += k_interleave(D) * kBlockN) {
      UNROLL for (int at = 0; at < kBlockN; at += kLanes) {
        if constexpr (D == Dtype::f16) {
          store(out + at, load_f16(from));
        } else {
          store_widened(out + at, load<Bits>(from));
        }
        from += kLanes * TileFormat<D>::lane_bytes;
      }
    }
    return buffer;
  }
};

// Compressed bfloat16, converted to float32.
struct WidenedCompressedSlices : CompressedSlices {
  static WidenedCompressedSlices of(const PackedMatrix& m, int n_block) {
    return {CompressedSlices::of(m, n_block)};
  }
  __attribute__((noinline)) const char* next(int count, char* buffer) {
    CompressedSteps local = steps;
    auto* out = reinterpret_cast<float*>(buffer);
    for (int i = 0; i < count; ++i, out += 2 * kBlockN) {
      local.read([&](int v, Bits pairs) INLINE_LAMBDA { store_widened(out + v * kLanes, pairs); });
    }
    steps = local;
    return buffer;
  }
};

// Compressed bfloat16, converted back.
template <class W>
struct DecompressedSlices {
  static constexpr int kPairs = W::step_bytes / kBf16StepBytes;  // In one of W's steps.
  static constexpr int header_bytes = 0, stored_step_bytes = kPairs * kCompressedStepBytes;
  CompressedSteps steps;

  static DecompressedSlices of(const PackedMatrix& m, int n_block) {
    return {CompressedSteps::of(m, n_block)};
  }
  const char* stored() const { return steps.at; }
  INLINE const char* next(int count, char* buffer) {
    decompress(steps, count * kPairs, buffer);
    return buffer;
  }
};

}  // namespace
}  // namespace stoker
