// LoRA's two matmuls. Compiled once for each instruction set, which STOKER_ISA names.
//
// In a decode step each adapter has a row or two, so both are bound by reading A and B. Each is
// read as one stream, in the order in which it is stored.
#include "../lora_kernels.h"
#include "tile.h"

namespace stoker {
namespace {

constexpr int kPrefetchBytes = 2048;
// A panel that is one vector would be a single chain of additions, and wait for each. So steps take
// turns among this many sums, whatever the number of rows.
constexpr int kChains = kPanelVecs == 1 ? 4 : 1;

// With four lanes, a taller tile would spill a sum while it widens bfloat16.
constexpr int kRegisterRows = kLanes == 4 ? 3 : kTileRows;

template <int Bytes>
INLINE void prefetch_after(const char* at) {
  UNROLL for (int line = 0; line < Bytes; line += 64) {
    __builtin_prefetch(at + kPrefetchBytes + line);
  }
}

// Converts a row to the format that a tile reads, with zeros up to `padded`.
template <Dtype D>
INLINE void prepare_row(const float* x, int count, int padded, float* to) {
  for (int at = 0; at < padded; at += kLanes) {
    TileFormat<D>::store_a(to, at, load_partial(x + at, count - at));
  }
}

template <Dtype D, int R>
__attribute__((noinline)) void shrink_panel(const float* x, size_t stride, const char* a, int steps,
                                            float scaling, float* out, size_t out_stride) {
  using F = TileFormat<D>;
  if (steps <= 0) __builtin_unreachable();
  Tile<D, R, 1> chains[kChains];
  UNROLL for (auto& chain : chains) chain.clear();
  for (int step = 0; step < steps; step += kChains) {
    prefetch_after<kChains * F::panel_bytes>(a);
    UNROLL for (auto& chain : chains) {
      chain.step(x, stride, [&](int) INLINE_LAMBDA { return a; });
      x += F::a_words;
      a += F::panel_bytes;
    }
  }
  chains[0].for_each([&](Vec sum, int row, int at) INLINE_LAMBDA {
    UNROLL for (int i = 1; i < kChains; ++i) sum += chains[i].sums[row][at / kLanes];
    store(out + row * out_stride + at, sum * scaling);
  });
}

template <Dtype D, int R>
__attribute__((noinline)) void expand_rows(const float* low_rank, int rank, const char* b,
                                           int first, int last, float* const* out) {
  using F = TileFormat<D>;
  constexpr int kPanels = panels_for(R);
  const int steps = rank / F::interleave;
  if (steps <= 0) __builtin_unreachable();
  const size_t panel_stride = size_t(steps) * F::panel_bytes;
  for (int column = first; column < last; column += kPanels * kPanel) {
    const char* panels = b + column / kPanel * panel_stride;
    Tile<D, R, kPanels> tile;
    tile.clear();
    for (int step = 0; step < steps; ++step) {
      prefetch_after<kPanels * F::panel_bytes>(panels + step * kPanels * F::panel_bytes);
      tile.step(low_rank + step * F::a_words, rank, [&](int p) INLINE_LAMBDA {
        return panels + p * panel_stride + step * F::panel_bytes;
      });
    }
    if (column + kPanels * kPanel <= last) {
      tile.for_each([&](Vec sum, int row, int at) INLINE_LAMBDA {
        store(out[row] + column + at, load(out[row] + column + at) + sum);
      });
      continue;
    }
    float sums[R][kBlockN];
    tile.write(sums[0], kBlockN);
    for (int row = 0; row < R; ++row) {
      for (int at = column; at < last; ++at) out[row][at] += sums[row][at - column];
    }
  }
}

// Calls `body(first, rows)` for parts of a tile that fit in the registers.
template <class Body>
INLINE void for_each_register_tile(const LoraTile& tile, Body body) {
  for (int first = 0; first < tile.count; first += kRegisterRows) {
    dispatch_rows<kRegisterRows>(tile.count - first, [&](auto rows) { body(first, rows); });
  }
}

void shrink(Dtype type, const LoraUpdate& update, const LoraTile& tile, const float* x,
            size_t stride, int inputs, float* low_rank, float* scratch) {
  const int padded = round_up(inputs, kLoraInputsMultiple);
  dispatch_dtype(type, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    for (int row = 0; row < tile.count; ++row) {
      prepare_row<D>(x + tile.rows[row] * stride, inputs, padded, scratch + row * padded);
    }
    for_each_register_tile(tile, [&](int first, auto rows) {
      for (int at = 0; at < update.rank; at += kPanel) {
        shrink_panel<D, decltype(rows)::value>(scratch + first * padded, padded,
                                               update.a + size_t(at) * padded * bytes_of(D),
                                               padded / k_interleave(D), update.scaling,
                                               low_rank + first * update.rank + at, update.rank);
      }
    });
  });
}

void expand(Dtype type, const LoraUpdate& update, const LoraTile& tile, const float* low_rank,
            int first_output, int last_output, float* out, size_t stride, float* scratch) {
  const int rank = update.rank;
  float* out_rows[kMaxTileRows];
  dispatch_dtype(type, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    for (int row = 0; row < tile.count; ++row) {
      prepare_row<D>(low_rank + row * rank, rank, rank, scratch + row * rank);
      out_rows[row] = out + tile.rows[row] * stride;
    }
    for_each_register_tile(tile, [&](int first, auto rows) {
      expand_rows<D, decltype(rows)::value>(scratch + first * rank, rank, update.b, first_output,
                                            last_output, out_rows + first);
    });
  });
}

}  // namespace

namespace STOKER_ISA {
extern const LoraKernels lora;
const LoraKernels lora = {shrink, expand};
}  // namespace STOKER_ISA

}  // namespace stoker
