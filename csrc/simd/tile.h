// The one inner loop of matmul and attention: R rows times P panels, held in registers.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

constexpr int kPanelVecs = kPanel / kLanes;
// Six rows keep two multiply-add pipes of four cycles' latency full, and leave registers
// for the operands.
constexpr int kRows =
    kAccumulators / kPanelVecs < kTileRows ? kAccumulators / kPanelVecs : kTileRows;

// Fewer rows take more panels, so that there are still enough independent sums.
constexpr int panels_for(int rows, int sums = kAccumulators) {
  int panels = kGroup / kPanel;
  while (rows * panels * kPanelVecs > sums) panels /= 2;
  return panels;
}

struct Prefetch {
  const char* at;
  int stride;

  template <int Count>
  INLINE void fetch() {
    UNROLL for (int i = 0; i < Count; ++i) __builtin_prefetch(at + i * stride, 0, 2);
    at += Count * stride;
  }
};

// A step is one word of every lane: one input, or two in bfloat16.
template <Dtype D>
struct Format {
  static constexpr int pack = pack_of(D);
  static constexpr int lane_bytes = pack * bytes_of(D);
  static constexpr int panel_bytes = kPanel * lane_bytes;
  static constexpr bool dot = kBf16Dot && D == Dtype::bf16;
  static constexpr int left_words = dot ? 1 : pack;  // Of each left row, in a step.

  // Writes inputs [at, at + kLanes) of a left row.
  static INLINE void put_left(float* row, int at, Vec v) {
    if constexpr (dot) {
      store(row + at / 2, to_bf16(v));
    } else {
      store(row + at, v);
    }
  }
};

template <Dtype D, int R, int P>
struct Tile {
  using F = Format<D>;
  static constexpr int kVecs = P * kPanelVecs;
  Vec sums[R][kVecs];

  template <class Body>
  INLINE void each(Body body) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVecs; ++v) body(sums[r][v], r, v * kLanes);
    }
  }

  INLINE void clear() {
    each([](Vec& sum, int, int) INLINED { sum = Vec{}; });
  }
  INLINE void read(const float* from, size_t stride) {
    each([&](Vec& sum, int r, int at) INLINED { sum = load(from + r * stride + at); });
  }
  INLINE void write(float* to, size_t stride) {
    each([&](Vec& sum, int r, int at) INLINED { store(to + r * stride + at, sum); });
  }

  // `panel(p)` is where panel p lies for this step.
  template <class Panel>
  INLINE void step(const float* left, size_t stride, Panel panel) {
    if constexpr (D == Dtype::f32) {
      add(left, stride, panel, [](const char* at) INLINED { return load(at); });
    } else if constexpr (D == Dtype::f16) {
      add(left, stride, panel, [](const char* at) INLINED { return load_f16(at); });
    } else if constexpr (F::dot) {
      add(left, stride, panel, [](const char* at) INLINED { return load(at); });
    } else {
      add(left, stride, panel, [](const char* at) INLINED { return first_half(load<Bits>(at)); });
      // Load the words again: keeping them would cost the registers that hold the sums.
      asm volatile("" ::: "memory");
      add(left + 1, stride, panel,
          [](const char* at) INLINED { return second_half(load<Bits>(at)); });
    }
  }

 private:
  template <class Panel, class Load>
  INLINE void add(const float* left, size_t stride, Panel panel, Load load_right) {
    Vec right[kVecs];
    UNROLL for (int v = 0; v < kVecs; ++v) {
      right[v] = load_right(panel(v / kPanelVecs) + v % kPanelVecs * kLanes * F::lane_bytes);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec x = splat(load<float>(left + r * stride));
      UNROLL for (int v = 0; v < kVecs; ++v) {
        if constexpr (F::dot) {
          sums[r][v] = dot_pairs((Bits)x, (Bits)right[v], sums[r][v]);
        } else if (R > kRows && r % 3 == 0) {
          // Fewer instructions and more loads. A third of the rows balances the two.
          sums[r][v] = mul_add_from(left[r * stride], right[v], sums[r][v]);
        } else {
          sums[r][v] = mul_add(x, right[v], sums[r][v]);
        }
      }
    }
  }
};

// Calls `body` with a row count of Least to R as a compile-time constant.
template <int R = kRows, int Least = 1, class Body>
INLINE void with_rows(int rows, Body&& body) {
  if constexpr (R > Least) {
    if (rows < R) return with_rows<R - 1, Least>(rows, body);
  }
  body(Constant<R>{});
}

// Rows are shared evenly among the tiles, since a tile of one or two rows is the least efficient.
INLINE int tile_start(int tile, int tiles, int rows) { return rows * tile / tiles; }

}  // namespace
}  // namespace stoker
