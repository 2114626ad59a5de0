// The GEMM microkernel of matmul and attention: R rows of A times P panels of B, accumulated in
// registers.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

constexpr int kPanelVecs = kPanel / kLanes;
// The tile height. Six rows keep two FMA pipes with a latency of four cycles full, and leave
// registers for the operands.
constexpr int kTileRows =
    kAccumulators / kPanelVecs < kMaxTileRows ? kAccumulators / kPanelVecs : kMaxTileRows;

// The tile width in panels. A shorter tile is wider, so that it still has enough independent
// accumulators.
constexpr int panels_for(int rows, int sums = kAccumulators) {
  int panels = kBlockN / kPanel;
  while (rows * panels * kPanelVecs > sums) panels /= 2;
  return panels;
}

// A cursor that prefetches upcoming weights into L2, a few lines for each step.
struct Prefetch {
  const char* at;
  int stride;

  template <int Count>
  INLINE void fetch() {
    UNROLL for (int i = 0; i < Count; ++i) __builtin_prefetch(at + i * stride, 0, 2);
    at += Count * stride;
  }
};

// The operand formats for weights of type D. A step along K consumes one word of every lane: one
// input, or two in bfloat16.
template <Dtype D>
struct TileFormat {
  static constexpr int interleave = k_interleave(D);
  static constexpr int lane_bytes = interleave * bytes_of(D);
  static constexpr int panel_bytes = kPanel * lane_bytes;
  static constexpr bool uses_dot = kHasBf16Dot && D == Dtype::bf16;
  static constexpr int a_words = uses_dot ? 1 : interleave;  // Words of a row of A in one step.

  // Writes inputs [at, at + kLanes) of a row of A.
  static INLINE void store_a(float* row, int at, Vec v) {
    if constexpr (uses_dot) {
      store(row + at / 2, to_bf16(v));
    } else {
      store(row + at, v);
    }
  }
};

// The accumulators of R rows and P panels.
template <Dtype D, int R, int P>
struct Tile {
  using F = TileFormat<D>;
  static constexpr int kVecs = P * kPanelVecs;
  Vec sums[R][kVecs];

  template <class Body>
  INLINE void for_each(Body body) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) body(sums[r][v], r, v * kLanes);
    }
  }

  INLINE void clear() {
    for_each([](Vec& sum, int, int) INLINE_LAMBDA { sum = Vec{}; });
  }
  INLINE void read(const float* from, size_t stride) {
    for_each([&](Vec& sum, int r, int at) INLINE_LAMBDA { sum = load(from + r * stride + at); });
  }
  INLINE void write(float* to, size_t stride) {
    for_each([&](Vec& sum, int r, int at) INLINE_LAMBDA { store(to + r * stride + at, sum); });
  }

  // Accumulates one step along K. `panel(p)` gives the address of panel p of B for this step.
  template <class Panel>
  INLINE void step(const float* a, size_t stride, Panel panel) {
    if constexpr (D == Dtype::f32) {
      accumulate(a, stride, panel, [](const char* at) INLINE_LAMBDA { return load(at); });
    } else if constexpr (D == Dtype::f16) {
      accumulate(a, stride, panel, [](const char* at) INLINE_LAMBDA { return load_f16(at); });
    } else if constexpr (F::uses_dot) {
      accumulate(a, stride, panel, [](const char* at) INLINE_LAMBDA { return load(at); });
    } else {
      accumulate(a, stride, panel,
                 [](const char* at) INLINE_LAMBDA { return even_bf16(load<Bits>(at)); });
      // Forces B to be loaded again: keeping it would take the accumulators' registers.
      asm volatile("" ::: "memory");
      accumulate(a + 1, stride, panel,
                 [](const char* at) INLINE_LAMBDA { return odd_bf16(load<Bits>(at)); });
    }
  }

 private:
  template <class Panel, class Load>
  INLINE void accumulate(const float* a, size_t stride, Panel panel, Load load_b) {
    Vec b[kVecs];
    UNROLL for (int v = 0; v < kVecs; ++v) {
      b[v] = load_b(panel(v / kPanelVecs) + v % kPanelVecs * kLanes * F::lane_bytes);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec x = splat(load<float>(a + r * stride));
      UNROLL for (int v = 0; v < kVecs; ++v) {
        if constexpr (F::uses_dot) {
          sums[r][v] = dot_bf16_pairs((Bits)x, (Bits)b[v], sums[r][v]);
        } else if (R > kTileRows && r % 3 == 0) {
          // A memory operand saves an instruction but adds loads. Using one for a third of the rows
          // balances the two.
          sums[r][v] = mul_add_broadcast(a[r * stride], b[v], sums[r][v]);
        } else {
          sums[r][v] = mul_add(x, b[v], sums[r][v]);
        }
      }
    }
  }
};

// Calls `body` with a row count from MinRows to R as a compile-time constant.
template <int R = kTileRows, int MinRows = 1, class Body>
INLINE void dispatch_rows(int rows, Body&& body) {
  if constexpr (R > MinRows) {
    if (rows < R) return dispatch_rows<R - 1, MinRows>(rows, body);
  }
  body(Constant<R>{});
}

// The first row of a tile. Rows are divided evenly, since a tile of one or two rows is the least
// efficient.
INLINE int tile_start(int tile, int tiles, int rows) { return rows * tile / tiles; }

}  // namespace
}  // namespace stoker
