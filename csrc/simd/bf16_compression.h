// Lossless compression of bfloat16 weights to about 12 bits, which a few rows read that much
// sooner.
//
// A weight's high byte is its sign and all but one bit of its exponent. Nearly all the weights of
// an N block have one of 16 high bytes: two signs, and 16 binades. So an N block starts with a
// table of those, and then a bitmap with a bit for each step (a pair of inputs). Its steps follow.
// One whose bit is set has a weight outside the table, and stays in 16 bits. Any other has three
// vectors for every four: two of low bytes, and one whose low and high nibbles index the table.
#pragma once

#include "../matmul_kernels.h"
#include "vec.h"

namespace stoker {
namespace {

constexpr int kVecBytes = 4 * kLanes;
constexpr int kBf16StepBytes = 4 * kBlockN, kCompressedStepBytes = 3 * kBlockN;
constexpr int kBlockSteps = kQuantBlock / 2;

// Reads the steps of a compressed N block in order.
struct CompressedSteps {
  const char* at;
  const uint8_t* header;
  int step;

  static CompressedSteps of(const PackedMatrix& m, int n_block) {
    const char* header = n_block_at(m, n_block);
    return {header + compressed_header_bytes(m), reinterpret_cast<const uint8_t*>(header), 0};
  }

  // Moves past the next step, and calls `use(v, pairs)` for its vectors `first + v`, for v below
  // Count. Both are multiples of four.
  template <int Count = kBlockN / kLanes, bool SpareRegister = true, class Use>
  INLINE void read(Use use, int first = 0) {
    const bool is_whole = header[16 + unsigned(step) / 8] >> unsigned(step) % 8 & 1;
    ++step;
    if (__builtin_expect(is_whole, false)) {
      UNROLL for (int v = 0; v < Count; ++v) use(v, load<Bits>(at + (first + v) * kVecBytes));
      at += kBf16StepBytes;
      return;
    }
    const auto& table = *reinterpret_cast<const uint8_t (*)[16]>(header);
    UNROLL for (int v = 0; v < Count; v += 4) {
      const char* three = at + (first + v) / 4 * 3 * kVecBytes;
      UNROLL for (int i = 0; i < 2; ++i) {
        const Bits indices = load<Bits>(three + 2 * kVecBytes);
        const Bits low = load<Bits>(three + i * kVecBytes);
        const Bits high =
            lookup_bytes(table, keep_bits<0x0F0F0F0F, SpareRegister>(indices >> 4 * i));
        use(v + 2 * i, interleave_bytes<false>(low, high));
        use(v + 2 * i + 1, interleave_bytes<true>(low, high));
      }
    }
    at += kCompressedStepBytes;
  }
};

// Writes the next `count` steps in 16 bits.
__attribute__((noinline)) void decompress(CompressedSteps& steps, int count, char* out) {
  CompressedSteps local = steps;  // Stays in registers, whatever `out` points to.
  for (int i = 0; i < count; ++i, out += kBf16StepBytes) {
    local.read([&](int v, Bits pairs) INLINE_LAMBDA { store(out + v * kVecBytes, pairs); });
  }
  steps = local;
}

// The lowest of the eight consecutive high bytes, without the sign, that an N block's table holds.
// The highest is that of a sample, so that an outlier does not waste the range.
int choose_lowest_high_byte(const uint8_t* weights, size_t count) {
  constexpr size_t kSamples = 1024;
  int highest = 7;
  for (size_t i = 0; i < count; i += (count / kSamples) | 1) {
    highest = max(highest, weights[2 * i + 1] & 0x7F);
  }
  return highest - 7;
}

// Writes one step in 12 bits, and returns false if that would change a weight.
INLINE bool compress_step(const char* from, int lowest, char* to) {
  typedef uint8_t UnsignedBytes __attribute__((vector_size(kVecBytes)));
  Bits outside{};
  UNROLL for (int v = 0; v < kBlockN / kLanes; v += 4, to += 3 * kVecBytes) {
    Bits indices{};
    UNROLL for (int i = 0; i < 2; ++i, from += 2 * kVecBytes) {
      const Bits first = load<Bits>(from), last = load<Bits>(from + kVecBytes);
      const Bits high = deinterleave_bytes<true>(first, last);
      const Bits above_lowest = (Bits)((UnsignedBytes)(high & 0x7F7F7F7F) - uint8_t(lowest));
      outside |= above_lowest & 0xF8F8F8F8;
      indices |= (above_lowest | (high >> 4 & 0x08080808)) << 4 * i;
      store(to + i * kVecBytes, deinterleave_bytes<false>(first, last));
    }
    store(to + 2 * kVecBytes, indices);
  }
  return is_zero(outside);
}

[[maybe_unused]] size_t compress(const PackedMatrix& m, int n_block, char* out) {
  const char* from = n_block_at(m, n_block);
  const int lowest =
      choose_lowest_high_byte(reinterpret_cast<const uint8_t*>(from), size_t(kBlockN) * m.inputs);
  __builtin_memset(out, 0, compressed_header_bytes(m));
  for (int i = 0; i < 16; ++i) out[i] = (lowest + i % 8) | i / 8 << 7;
  char* to = out + compressed_header_bytes(m);
  for (int step = 0; step < round_up(m.inputs / 2, kBlockSteps); ++step, from += kBf16StepBytes) {
    if (compress_step(from, lowest, to)) {
      to += kCompressedStepBytes;
    } else {
      out[16 + step / 8] |= 1 << step % 8;
      __builtin_memcpy(to, from, kBf16StepBytes);
      to += kBf16StepBytes;
    }
  }
  return to - out;
}

void read_compressed_row(const PackedMatrix& m, int row, float* out) {
  auto steps = CompressedSteps::of(m, row / kBlockN);
  for (int i = 0; i < m.inputs; i += 2) {
    uint16_t pairs[kBlockN][2];
    decompress(steps, 1, reinterpret_cast<char*>(pairs));
    for (int j = 0; j < 2; ++j) out[i + j] = Scalar<Dtype::bf16>::to_float(pairs[row % kBlockN][j]);
  }
}

}  // namespace
}  // namespace stoker
