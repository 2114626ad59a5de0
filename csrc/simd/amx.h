// Intel's AMX instructions, or an emulation of them that follows Intel's manual.
//
// A thread has eight tiles, each a matrix of up to 16 rows of 64 bytes. They are named by
// constants.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

constexpr int kAmxRows = 16;

// The operand of LDTILECFG, for palette 1.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == 64);

#ifndef STOKER_EMULATE

// Written as assembly, since GCC's intrinsics do not say which memory they read.
INLINE void tile_configure(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
INLINE void tile_release() { asm volatile("tilerelease"); }

template <int T>
INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}
template <int T>
INLINE void tile_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(T), "r"(from), "r"(stride) : "memory");
}
template <int T>
INLINE void tile_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(T), "r"(to), "r"(stride) : "memory");
}
// C += A B, where the words of A and B hold two bfloat16.
template <int C, int A, int B>
INLINE void tile_dot_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}
// C += A B, where the words of A hold four signed bytes, and those of B four unsigned ones.
template <int C, int A, int B>
INLINE void tile_dot_bytes() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

#else

// It traps wherever the processor would raise an exception.
struct EmulatedTiles {
  TileConfig config{0};
  Bits rows[8][kAmxRows];

  int height(int tile) const {
    if (config.palette != 1 || !config.rows[tile]) __builtin_trap();
    return config.rows[tile];
  }
  // The words of a row of A, after checking that the three shapes fit.
  int depth(int c, int a, int b) const {
    const bool fits = height(c) == height(a) && config.row_bytes[a] == 4 * height(b) &&
                      config.row_bytes[c] == config.row_bytes[b];
    if (!fits || c == a || c == b || a == b) __builtin_trap();
    return height(b);
  }
};
thread_local EmulatedTiles tiles;

void tile_configure(const TileConfig& config) {
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    if (rows > (tile < 8 ? kAmxRows : 0) || bytes > 64 || !rows != !bytes) __builtin_trap();
  }
  tiles = {config, {}};
}
void tile_release() { tiles.config.palette = 0; }

template <int T>
void tile_zero() {
  for (int row = 0; row < tiles.height(T); ++row) tiles.rows[T][row] = Bits{};
}
template <int T>
void tile_load(const void* from, size_t stride) {
  tile_zero<T>();
  for (int row = 0; row < tiles.height(T); ++row) {
    __builtin_memcpy(&tiles.rows[T][row], static_cast<const char*>(from) + row * stride,
                     tiles.config.row_bytes[T]);
  }
}
template <int T>
void tile_store(void* to, size_t stride) {
  for (int row = 0; row < tiles.height(T); ++row) {
    __builtin_memcpy(static_cast<char*>(to) + row * stride, &tiles.rows[T][row],
                     tiles.config.row_bytes[T]);
  }
}

// The even and the odd products are summed apart, from zero. Subnormals count as zero throughout.
__attribute__((noinline)) void emulate_dot_bf16(int c, int a, int b) {
  const auto flush = [](Vec x) INLINE_LAMBDA {
    const Ints is_normal = (Ints)(((Bits)x & 0x7F800000) + 0x7FFFFFFF) >> 31;
    return (Vec)((Bits)x & ((Bits)is_normal | 0x80000000));
  };
  EmulatedTiles& t = tiles;
  const int depth = t.depth(c, a, b);
  for (int row = 0; row < t.height(c); ++row) {
    Vec even{}, odd{};
    for (int k = 0; k < depth; ++k) {
      const Bits x = Bits{} + t.rows[a][row][k], y = t.rows[b][k];
      even = flush(mul_add(flush(even_bf16(x)), flush(even_bf16(y)), even));
      odd = flush(mul_add(flush(odd_bf16(x)), flush(odd_bf16(y)), odd));
    }
    t.rows[c][row] = (Bits)flush(flush((Vec)t.rows[c][row]) + flush(even + odd));
  }
}

__attribute__((noinline)) void emulate_dot_bytes(int c, int a, int b) {
  EmulatedTiles& t = tiles;
  const int depth = t.depth(c, a, b);
  for (int row = 0; row < t.height(c); ++row) {
    for (int k = 0; k < depth; ++k) {
      const Ints x = (Ints)(Bits{} + t.rows[a][row][k]);
      t.rows[c][row] = (Bits)dot_bytes(t.rows[b][k], x, (Ints)t.rows[c][row]);
    }
  }
}

template <int C, int A, int B>
void tile_dot_bf16() {
  emulate_dot_bf16(C, A, B);
}
template <int C, int A, int B>
void tile_dot_bytes() {
  emulate_dot_bytes(C, A, B);
}

#endif

}  // namespace
}  // namespace stoker
