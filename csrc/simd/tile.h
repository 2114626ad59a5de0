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

// Intel's server cores have too few lines in flight while they read one page at a time, since their
// own prefetcher starts anew on each. AMD's, which use the bfloat16 dot, are left to read in order.
constexpr bool kPrefetchesAcrossPages = kLanes == 16 && !kHasBf16Dot;
constexpr int kPrefetchPages = 4;

// A cursor that prefetches upcoming weights into L2, a few lines for each step.
struct Prefetch {
  const char* at;
  int stride;

  template <int Count>
  INLINE void fetch() {
    UNROLL for (int i = 0; i < Count; ++i) __builtin_prefetch(at + i * stride, 0, 2);
    at += Count * stride;
  }

  // `fetch<kPrefetchPages>`, which takes each aligned group of that many pages side by side. It
  // runs half a group further ahead, since a group's first page is then complete only with its
  // last.
  INLINE void fetch_across_pages() {
    constexpr uintptr_t kPage = 4096, kGroup = kPrefetchPages * kPage;
    const uintptr_t offset = uintptr_t(at) % kGroup;
    const char* line = at - offset + offset / kPrefetchPages + kGroup / 2;
    UNROLL for (int i = 0; i < kPrefetchPages; ++i) __builtin_prefetch(line + i * kPage, 0, 2);
    at += kPrefetchPages * stride;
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

// Keeps the compiler from holding an operand in a register, in place of loading it again.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Calls `product(r, v, a_at(r), b_at(v))` for R rows and V vectors. Only the operand of which there
// are fewer is held in registers, since the accumulators take the rest.
template <int R, int V, class A, class B, class Product>
INLINE void for_each_product(A a_at, B b_at, Product product) {
  if constexpr (R < V) {
    decltype(a_at(0)) a[R];
    UNROLL for (int r = 0; r < R; ++r) a[r] = a_at(r);
    UNROLL for (int v = 0; v < V; ++v) {
      const auto b = b_at(v);
      UNROLL for (int r = 0; r < R; ++r) product(r, v, a[r], b);
    }
  } else {
    decltype(b_at(0)) b[V];
    UNROLL for (int v = 0; v < V; ++v) b[v] = b_at(v);
    UNROLL for (int r = 0; r < R; ++r) {
      const auto a = a_at(r);
      UNROLL for (int v = 0; v < V; ++v) product(r, v, a, b[v]);
    }
  }
}

alignas(64) const float kZeroSums[2 * kMaxTileRows * kBlockN] = {};  // For the tallest tile.

// The accumulators of R rows and P panels.
template <Dtype D, int R, int P>
struct Tile {
  using F = TileFormat<D>;
  static_assert(P > 0);
  static constexpr int kVecs = P * kPanelVecs;
  // Where the sums and the operands would take every register, a step is done a panel at a time.
  static constexpr int kPartVecs =
      R * kVecs + R + 1 >= kRegisters && R < kVecs ? kPanelVecs : kVecs;
  static constexpr bool kHasSpareRegister =
      R * kVecs + (R < kPartVecs ? R : kPartVecs) + 2 < kRegisters;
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
  // Starts from earlier sums if `accumulate`, and otherwise from zero. Given a branch, GCC would
  // keep a second copy of some accumulators.
  INLINE void resume(const float* sums_so_far, bool accumulate, size_t stride = kBlockN) {
    const float* from = accumulate ? sums_so_far : kZeroSums;
    if (!accumulate) stride = kBlockN;
    asm("" : "+r"(from));
    for_each([&](Vec& sum, int r, int at) INLINE_LAMBDA { sum = load(from + r * stride + at); });
  }
  INLINE void write(float* to, size_t stride) {
    for_each([&](Vec& sum, int r, int at) INLINE_LAMBDA { store(to + r * stride + at, sum); });
  }

  // Accumulates one step along K. `panel(p)` gives the address of panel p of B for this step.
  template <class Panel>
  INLINE void step(const float* a, size_t stride, Panel panel) {
    UNROLL for (int first = 0; first < kVecs; first += kPartVecs) {
      const auto add = [&](const float* inputs, auto load_b) INLINE_LAMBDA {
        accumulate(inputs, stride, first, [&](int v) INLINE_LAMBDA {
          return load_b(panel(v / kPanelVecs) + v % kPanelVecs * kLanes * F::lane_bytes);
        });
        forget_loads();
      };
      if constexpr (D == Dtype::f16) {
        add(a, [](const char* at) INLINE_LAMBDA { return load_f16(at); });
      } else if constexpr (D == Dtype::f32 || F::uses_dot) {
        add(a, [](const char* at) INLINE_LAMBDA { return load(at); });
      } else {
        add(a, [](const char* at) INLINE_LAMBDA { return even_bf16(load<Bits>(at)); });
        add(a + 1, [](const char* at)
                       INLINE_LAMBDA { return odd_bf16<kHasSpareRegister>(load<Bits>(at)); });
      }
    }
  }

 private:
  template <class B>
  INLINE void accumulate(const float* a, size_t stride, int first, B b_at) {
    for_each_product<R, kPartVecs>([&](int r)
                                       INLINE_LAMBDA { return splat(load<float>(a + r * stride)); },
                                   [&](int v) INLINE_LAMBDA { return b_at(first + v); },
                                   [&](int r, int part_v, Vec x, Vec b) INLINE_LAMBDA {
                                     const int v = first + part_v;
                                     if constexpr (F::uses_dot) {
                                       sums[r][v] = dot_bf16_pairs((Bits)x, (Bits)b, sums[r][v]);
                                     } else {
                                       add_product(sums[r][v], x, b);
                                     }
                                   });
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

// The end of a tile of at most R rows. AMX takes whole tiles, since changing their shape is slow.
template <int R>
INLINE int tile_end(int tile, int tiles, int rows) {
  return R > kMaxTileRows ? min(rows, (tile + 1) * R) : tile_start(tile + 1, tiles, rows);
}

}  // namespace
}  // namespace stoker
