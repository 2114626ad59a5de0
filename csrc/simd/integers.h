// Products of int8 activations with int8 or int4 weights. matrix_kernels.h gives the formats.
//
// A block's sum is exact in integers, and blocks are added in order, so these too give the same
// bits for any batch.
#pragma once

#include "../matrix_kernels.h"
#include "tile.h"

namespace stoker {
namespace {

// A block of a quantized row, as the tiles read it.
struct LeftBlock {
  float scale;
  float total;    // Of the values, scaled: what a weight's offset multiplies.
  int32_t start;  // Undoes the bias that makes the weights unsigned.
  int32_t unused;
  // Four int8 a word. Where products are taken in 16 bits: bytes 0 and 2 of each word, widened,
  // and then bytes 1 and 3.
  int32_t words[2][kBlock / 4];
};
static_assert(sizeof(LeftBlock) == 4 * kLeftBlockWords);

// Without VNNI, x86's byte products saturate at 16 bits. A block of int4 stays below that.
template <int B>
constexpr bool kWidened = B == 8 && !kByteDot;
template <int B>
constexpr bool kShortSums = B == 4 && !kByteDot;

// To the nearest, and ties to even.
INLINE Vec nearest(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

template <int B>
void quantize_left(const float* x, int count, float* row) {
  typedef int16_t Pairs __attribute__((vector_size(kBlock)));
  auto* block = reinterpret_cast<LeftBlock*>(row);
  for (int first = 0; first < count; first += kBlock, ++block) {
    Vec values[kBlock / kLanes];
    Ints sizes{};  // Compared as integers, among which a NaN is the largest and is not lost.
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
      values[v] = load_some(x + first + v * kLanes, count - first - v * kLanes);
      const Ints size = (Ints)values[v] & 0x7FFFFFFF;
      sizes = size > sizes ? size : sizes;
    }
    const float top =
        fold((Vec)sizes, [](Vec a, Vec b) INLINED { return (Ints)a > (Ints)b ? a : b; });
    const float inverse = top > 1e-30f ? 127 / top : 0;
    Vec sum{};
    int8_t bytes[kBlock];
    // Straight to their place where they can go: a wide load would wait for narrow stores.
    int8_t* const out = kWidened<B> ? bytes : reinterpret_cast<int8_t*>(block->words[0]);
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
      const Vec shifted = values[v] * inverse + 0x1.8p23f;  // The integer is in the low bits.
      sum += shifted - 0x1.8p23f;
      store(out + v * kLanes, low_bytes((Ints)shifted));
    }
    const float total = top < kInfinity ? sum_of(sum) : 0;
    block->scale = top / 127;
    block->total = total * block->scale;
    block->start =
        kShortSums<B> ? uint16_t(-4 * int(total)) * 0x10001u : -int(total) * (1 << (B - 1));
    if constexpr (kWidened<B>) {
      Pairs pairs;
      __builtin_memcpy(&pairs, bytes, kBlock);
      store(block->words[0], Pairs(pairs << 8) >> 8);
      store(block->words[1], pairs >> 8);
    }
  }
}

// With `Steps`, each block ends in its own steps and offsets.
template <int B, bool Steps = B == 4>
struct IntegerWeights {
  // With 32 wide registers the float sums stay in them too: storing those costs a fifth of a block.
  // Sixteen have no room for twelve sums beside the products on their way to them.
  static constexpr bool kResident = kLanes == 16;
  static constexpr int kSums = kResident ? kAccumulators / 2 : kAccumulators * 2 / 3;
  static constexpr int rows = kSums / kPanelVecs < kTileRows ? kSums / kPanelVecs : kTileRows;
  static constexpr int header_bytes = 4 * kGroup;
  static constexpr int step_bytes = Steps ? block_bytes(B) : level_bytes(B);
  static constexpr int left_words = kLeftBlockWords;
  static constexpr int fetches = B == 8 ? 8 : 5;  // Cache lines of a panel in a step.
  static constexpr int panels(int rows) { return panels_for(rows, kSums); }
  static constexpr bool one_pass(int rows) { return !kResident || panels(rows) * kPanel == kGroup; }
  static int steps(int inputs) { return ceil_div(inputs, kBlock); }

  template <int R>
  static __attribute__((noinline)) void slice(const float* x, size_t stride, const char* weights,
                                              int steps, bool resume, float* sums, Prefetch next) {
    constexpr int P = panels(R);
    if constexpr (kResident) {
      _Pragma("GCC unroll 1") for (int first = 0; first < kGroup; first += P * kPanel) {
        Tile<Dtype::f32, R, P> tile;
        resume ? tile.read(sums + first, kGroup) : tile.clear();
        for (int step = 0; step < steps; ++step) {
          block<R, P>(x + step * left_words, stride, weights + size_t(step) * step_bytes, first,
                      next, [&](int r, int v) INLINED -> Vec& { return tile.sums[r][v]; });
        }
        tile.write(sums + first, kGroup);
      }
    } else {
      if (!resume) __builtin_memset(sums, 0, sizeof(float) * R * kGroup);
      for (int step = 0; step < steps; ++step, x += left_words, weights += step_bytes) {
        _Pragma("GCC unroll 1") for (int first = 0; first < kGroup; first += P * kPanel) {
          block<R, P>(x, stride, weights, first, next, [&](int r, int v) INLINED -> StoredVec& {
            return *reinterpret_cast<StoredVec*>(sums + first + r * kGroup + v * kLanes);
          });
        }
      }
    }
  }

 private:
  typedef float StoredVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

  template <int R, int P, class Sum>
  static INLINE void block(const float* x, size_t stride, const char* weights, int first,
                           Prefetch& next, Sum sum_at) {
    constexpr int kVecs = P * kPanelVecs;
    const auto left = [&](int r)
                          INLINED { return reinterpret_cast<const LeftBlock*>(x + r * stride); };
    Ints dots[R][kVecs];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = Ints{} + left(r)->start;
    }
    const char* right = weights + 4 * first;
    const auto add = [&](int half, int word, auto unpack) INLINED {
      Bits lanes[kVecs];
      UNROLL for (int v = 0; v < kVecs; ++v) lanes[v] = unpack(load<Bits>(right + 4 * kLanes * v));
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints inputs = Ints{} + left(r)->words[half][word];
        UNROLL for (int v = 0; v < kVecs; ++v) {
          Ints& dot = dots[r][v];
          if constexpr (kWidened<B>) {
            dot += dot_shorts((Shorts)lanes[v], (Shorts)inputs);
          } else if constexpr (kShortSums<B>) {
            dot = (Ints)((UnsignedShorts)dot + (UnsignedShorts)dot_byte_pairs(lanes[v], inputs));
          } else {
            dot = dot_bytes(lanes[v], inputs, dot);
          }
          keep_in_register(dot);
        }
      }
      asm volatile("" ::: "memory");  // As in Tile::step.
    };
    _Pragma("GCC unroll 2") for (int i = 0; i < B; ++i, right += 4 * kGroup) {
      next.fetch<P>();
      if constexpr (B == 4) {
        add(0, 2 * i, [](Bits w) INLINED { return w & 0x0F0F0F0F; });
        add(0, 2 * i + 1, [](Bits w) INLINED { return w >> 4 & 0x0F0F0F0F; });
      } else if constexpr (kWidened<B>) {
        add(0, i, [](Bits w) INLINED { return w & 0x00FF00FF; });
        add(1, i, [](Bits w) INLINED { return (Bits)((UnsignedShorts)w >> 8); });
      } else {
        add(0, i, [](Bits w) INLINED { return w; });
      }
    }
    if constexpr (B == 4) next.fetch<P>();

    const char* extras = weights + 4 * kGroup * B + first;
    UNROLL for (int v = 0; v < kVecs; ++v) {
      Vec step{}, offset{};
      if constexpr (Steps) {
        step = __builtin_convertvector(load_bytes(extras + v * kLanes), Vec) + 128.0f;
        offset = __builtin_convertvector(load_bytes(extras + kGroup + v * kLanes), Vec);
        offset *= kOffsetUnit;
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints whole =
            kShortSums<B> ? dot_shorts((Shorts)dots[r][v], Shorts{} + 1) : dots[r][v];
        Vec dot = __builtin_convertvector(whole, Vec), sum = sum_at(r, v);
        if constexpr (Steps) {
          dot *= step;
          sum = mul_add(offset, splat(left(r)->total), sum);
        }
        sum_at(r, v) = mul_add(dot, splat(left(r)->scale), sum);
      }
    }
  }
};

}  // namespace
}  // namespace stoker
