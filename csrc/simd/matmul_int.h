// Matmul of int8 activations with weights of up to 8 bits. matmul_kernels.h describes the formats.
//
// A quant block's sum is exact in integers, and blocks are added in order, so these kernels too
// give the same bits for any batch.
#pragma once

#include "activations.h"
#include "tile.h"

namespace stoker {
namespace {

constexpr int kBlockWords = kQuantBlock / 4;  // Of one output, with a byte for each weight.

// The base of a block format, which says how to read one quant block of an N block. A format adds
// its size as `step_bytes`, and `word(block, index, channel)`, which gives four weights of each
// output as bytes that are `bias` too large. With `has_scales`, each group's sum is multiplied by
// `scale(block, group, channel)`. With `has_offsets`, `offset(block, channel)` is added to every
// weight.
template <int B>
struct BlockFormat {
  using Activations = ActivationBlock;
  static constexpr int bits = B;
  static constexpr int bias = 1 << (B - 1);
  static constexpr int groups = 1;
  static constexpr int header_bytes = 4 * kBlockN;  // Of an N block: each output's scale.
  static constexpr bool has_scales = false, has_offsets = false, is_wide = false;
  // Factors that the activations' scale and total take on, since `scale` and `offset` lack them.
  static constexpr float rescale = 1, offset_rescale = 1;
  static constexpr int decode_registers = 0;

  static INLINE Bits stored_word(const char* block, int index, int channel) {
    return load<Bits>(block + 4 * (index * kBlockN + channel));
  }
  static INLINE Bits nibbles(const char* block, int index, int channel) {
    return stored_word(block, index / 2, channel) >> index % 2 * 4 & 0x0F0F0F0F;
  }
};

struct Int8Blocks : BlockFormat<8> {
  static constexpr int step_bytes = qweight_bytes(8);
  static constexpr int bias = kByteDotIsSigned ? 0 : 128;
  static constexpr int decode_registers = kByteDotIsSigned;

  static INLINE Bits word(const char* block, int index, int channel) {
    return stored_word(block, index, channel) ^ (kByteDotIsSigned ? 0x80808080 : 0);
  }
};

// int8 weights of any norm, multiplied as 16-bit values. See WideActivationBlock.
struct WideInt8Blocks : Int8Blocks {
  using Activations = WideActivationBlock;
  static constexpr bool is_wide = true;
  static constexpr int decode_registers = 1;
};

// int4 weights whose scales are kept elsewhere.
struct Int4Blocks : BlockFormat<4> {
  static constexpr int step_bytes = qweight_bytes(4);
  static constexpr int decode_registers = 1;

  static INLINE Bits word(const char* block, int index, int channel) {
    return nibbles(block, index, channel);
  }
};

// int4 or int5 weights, with a step and an offset in each block.
template <int B>
struct AffineBlocks : BlockFormat<B> {
  static constexpr int step_bytes = block_bytes(B);
  static constexpr bool has_scales = true, has_offsets = true;
  static constexpr float offset_rescale = offset_unit(B);
  static constexpr int decode_registers = B == 4 ? 1 : 3;

  static INLINE Bits word(const char* block, int index, int channel) {
    const Bits low = AffineBlocks::nibbles(block, index, channel);
    if constexpr (B == 4) return low;
    const Bits fifth = AffineBlocks::stored_word(block, 4, channel);
    return low | ((index < 4 ? fifth << (4 - index) : fifth >> (index - 4)) & 0x10101010);
  }
  // With kShortSums these are not floats: each word has its step twice, in 16 bits.
  static INLINE Vec scale(const char* block, int, int channel) {
    const Ints steps = load_unsigned_bytes(block + qweight_bytes(B) + channel);
    return kShortSums ? (Vec)(steps | steps << 16) : __builtin_convertvector(steps, Vec);
  }
  static INLINE Vec offset(const char* block, int channel) {
    const Ints offsets = load_bytes(block + qweight_bytes(B) + kBlockN + channel);
    return __builtin_convertvector(offsets, Vec);
  }
};

// Blocks of any format as bytes and floats, which many rows read without decoding them again.
template <int Groups, bool HasScales, bool HasOffsets>
struct UnpackedBlocks : BlockFormat<8> {
  static constexpr int groups = Groups;
  static constexpr bool has_scales = HasScales, has_offsets = HasOffsets;
  static constexpr int step_bytes = 4 * kBlockN * (kBlockWords + Groups * HasScales + HasOffsets);

  static INLINE Bits word(const char* block, int index, int channel) {
    return stored_word(block, index, channel);
  }
  static INLINE Vec scale(const char* block, int group, int channel) {
    return (Vec)stored_word(block, kBlockWords + group, channel);
  }
  static INLINE Vec offset(const char* block, int channel) {
    return (Vec)stored_word(block, kBlockWords + Groups, channel);
  }
};

template <class F>
using Unpacked = UnpackedBlocks<F::groups, F::has_scales, F::has_offsets>;

// Converts a block of the format F to Unpacked<F>.
template <class F>
INLINE void unpack_block(const char* __restrict block, char* __restrict out) {
  for (int channel = 0; channel < kBlockN; channel += kLanes) {
    const auto at = [&](int index) INLINE_LAMBDA { return out + 4 * (index * kBlockN + channel); };
    UNROLL for (int i = 0; i < kBlockWords; ++i) store(at(i), F::word(block, i, channel));
    if constexpr (F::has_scales) {
      UNROLL for (int group = 0; group < F::groups; ++group) {
        store(at(kBlockWords + group), F::scale(block, group, channel));
      }
    }
    if constexpr (F::has_offsets) store(at(kBlockWords + F::groups), F::offset(block, channel));
  }
}

// The scales of one group of a block, for a vector of outputs.
template <class F>
struct GroupScale {
  Vec scale{}, offset{};

  INLINE GroupScale(const char* block, int group, int channel) {
    if constexpr (F::has_scales) scale = F::scale(block, group, channel);
    if constexpr (F::has_offsets) offset = F::offset(block, channel);
  }

  // Adds the group's exact products with one row to the float sums.
  INLINE Vec add(Vec sum, Ints dot, const ActivationBlock& a) const {
    // Adding the two halves takes a multiplication, which can just as well apply an integer step.
    constexpr bool kHasShortSteps = kShortSums && F::has_offsets;
    if constexpr (kHasShortSteps) dot = dot_shorts((Shorts)dot, (Shorts)scale);
    Vec product = __builtin_convertvector(dot, Vec);
    if constexpr (F::has_scales && !kHasShortSteps) product *= scale;
    if constexpr (F::has_offsets) sum = mul_add(offset, splat(a.total), sum);
    return mul_add(product, splat(a.scale), sum);
  }
};

// The prefetching of a tile of R rows and P panels, which has MaxCalls chances in a step. Beyond
// kStreamRows it takes each line only once: tiles share a step's lines, and are bound by their
// loads.
template <int R, int P, int MaxCalls>
class StepPrefetch {
 public:
  INLINE explicit StepPrefetch(Prefetch next) : next_(next) {
    if constexpr (R > kStreamRows) {
      const int bytes = ceil_div(MaxCalls * P * next.stride, kLines);
      calls_ = max(1, min(MaxCalls, ceil_div(bytes, 64)));
      next_.stride = ceil_div(bytes, calls_);
    }
  }

  INLINE void fetch(int call) {
    if (call >= MaxCalls || (call > 0 && call >= calls_)) return;
    kAcrossPages ? next_.fetch_across_pages() : next_.fetch<P>();
  }

 private:
  static constexpr bool kAcrossPages = kPrefetchesAcrossPages && R > kStreamRows;
  static constexpr int kLines = kAcrossPages ? kPrefetchPages : P;  // In a call.
  Prefetch next_;
  int calls_ = MaxCalls;
};

// The weight policy for blocks of the format F. A step is one block, and a tile has at most
// MaxRows.
template <class F, int MaxRows = kMaxTileRows>
struct IntegerWeights {
  // With 32 wide registers the float sums stay in registers too, since storing them costs a fifth
  // of a block's time.
  static constexpr bool kSumsInRegisters = kLanes == 16;
  static constexpr bool fits(int rows, int vecs) {
    int operands = (rows < vecs ? rows : vecs) + 2 + F::decode_registers;
    if (kRegisters == 32 && F::decode_registers) operands += 4;  // Constants that stay loaded.
#ifdef STOKER_BYTE_MATMUL
    if (rows > 1) rows = round_up(rows, 2);
#endif
    const int sums = rows * vecs * (kSumsInRegisters ? 2 : 1);
    return sums + operands <= kRegisters && sums <= kAccumulators;
  }
  static constexpr int tallest(int rows) {
    return fits(rows, kPanelVecs) ? rows : tallest(rows - 1);
  }
  static constexpr int panels(int rows, int most = kBlockN / kPanel) {
    return fits(rows, most * kPanelVecs) ? most : panels(rows, most / 2);
  }

  static constexpr int rows = tallest(MaxRows);
  static_assert(rows >= kStreamRows);
  static constexpr int step_bytes = F::step_bytes;
  static constexpr int a_words = sizeof(typename F::Activations) / 4;
  static constexpr int prefetches = F::bits == 8 ? 8 : F::bits + 1;  // Lines of a panel in a step.
  static constexpr int stream_prefetch_bytes = F::bits == 8 ? 384 : 1024;
  static int steps(int inputs) { return ceil_div(inputs, kQuantBlock); }

  template <int R>
  static __attribute__((noinline)) void microkernel(const float* x, size_t stride,
                                                    const char* weights, int steps, bool accumulate,
                                                    float* sums, Prefetch prefetch) {
    constexpr int P = panels(R);
    StepPrefetch<R, P, prefetches> next(prefetch);
    if constexpr (kSumsInRegisters) {
      _Pragma("GCC unroll 1") for (int first = 0; first < kBlockN; first += P * kPanel) {
        Tile<Dtype::f32, R, P> tile;
        tile.resume(sums + first, accumulate);
        for (int step = 0; step < steps; ++step) {
          multiply_block<R, P * kPanelVecs>(
              x + step * a_words, stride, weights + size_t(step) * step_bytes, first, next,
              [&](int r, int v) INLINE_LAMBDA -> Vec& { return tile.sums[r][v]; });
        }
        tile.write(sums + first, kBlockN);
      }
    } else {
      Ints zero{};
      keep_in_register(zero);  // Or the loop becomes a `rep stos`, which is slow to start.
      for (int at = 0; !accumulate && at < R * kBlockN; at += kLanes) store(sums + at, zero);
      for (int step = 0; step < steps; ++step, x += a_words, weights += step_bytes) {
        _Pragma("GCC unroll 1") for (int first = 0; first < kBlockN; first += P * kPanel) {
          multiply_block<R, P * kPanelVecs>(
              x, stride, weights, first, next, [&](int r, int v) INLINE_LAMBDA -> StoredVec& {
                return *reinterpret_cast<StoredVec*>(sums + first + r * kBlockN + v * kLanes);
              });
        }
      }
    }
  }

 private:
  static constexpr int kGroupWords = kBlockWords / F::groups;

  // Multiplies R rows by V vectors of a block, from output `first` on, and adds to `sum_at(r, v)`.
  template <int R, int V, class Next, class Sum>
  static INLINE void multiply_block(const float* x, size_t stride, const char* block, int first,
                                    Next& next, Sum sum_at) {
    const auto a = [&](int r) INLINE_LAMBDA -> auto& {
      return *reinterpret_cast<const typename F::Activations*>(x + r * stride);
    };
    UNROLL for (int group = 0; group < F::groups; ++group) {
      Ints dots[R][V];
      dot_group(a, group, dots, next, [&](int index, int v) INLINE_LAMBDA {
        return F::word(block, index, first + v * kLanes);
      });
      if constexpr (kShortSums && !F::is_wide && !F::has_offsets) {
        UNROLL for (auto& row : dots) {
          UNROLL for (Ints& dot : row)
              keep_in_register(dot = dot_shorts((Shorts)dot, Shorts{} + 1));
        }
      }
      UNROLL for (int v = 0; v < V; ++v) {
        forget_loads();
        const GroupScale<F> scale(block, group, first + v * kLanes);
        UNROLL for (int r = 0; r < R; ++r) sum_at(r, v) = scale.add(sum_at(r, v), dots[r][v], a(r));
      }
    }
  }

  // Computes one group's integer sums.
  template <int R, int V, class A, class Next, class Word>
  static INLINE void dot_group(A a, int group, Ints (&dots)[R][V], Next& next, Word word) {
#ifdef STOKER_BYTE_MATMUL
    if constexpr (R > 1) return dot_group_in_pairs(a, group, dots, next, word);
#endif
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) dots[r][v] = Ints{} + a(r).initial[group];
    }
    const auto add = [&](auto inputs_at, auto weights_at) INLINE_LAMBDA {
      for_each_product<R, V>(inputs_at, weights_at,
                             [&](int r, int v, Ints inputs, Bits weights) INLINE_LAMBDA {
                               dots[r][v] = add_products(weights, inputs, dots[r][v]);
                               keep_in_register(dots[r][v]);
                             });
      forget_loads();
    };
    UNROLL for (int i = 0; i < kGroupWords; ++i) {
      const int index = group * kGroupWords + i;
      next.fetch(index);
      const auto inputs = [&](int r) INLINE_LAMBDA { return Ints{} + a(r).words[index]; };
      if constexpr (F::is_wide) {
        add(inputs, [&](int v) INLINE_LAMBDA { return word(index, v) & 0x00FF00FF; });
        add([&](int r) INLINE_LAMBDA { return Ints{} + a(r).odd_words[index]; },
            [&](int v) INLINE_LAMBDA { return (Bits)((UnsignedShorts)word(index, v) >> 8); });
      } else {
        add(inputs, [&](int v) INLINE_LAMBDA { return word(index, v); });
      }
    }
  }

  static INLINE Ints add_products(Bits weights, Ints inputs, Ints dot) {
    if constexpr (kHasByteDot) return dot_bytes(weights, inputs, dot);
    if constexpr (F::is_wide) return dot + dot_shorts((Shorts)weights, (Shorts)inputs);
    return add_byte_pairs(weights, inputs, dot);
  }

#ifdef STOKER_BYTE_MATMUL
  // `dot_group` for two rows at a time. An odd last row is paired with itself.
  template <int R, int V, class A, class Next, class Word>
  static INLINE void dot_group_in_pairs(A a, int group, Ints (&dots)[R][V], Next& next, Word word) {
    constexpr int kPairs = ceil_div(R, 2);
    const auto second = [&](int pair)
                            INLINE_LAMBDA -> auto& { return a(min(2 * pair + 1, R - 1)); };
    ByteMatmul sums[kPairs][V];
    UNROLL for (int p = 0; p < kPairs; ++p) {
      UNROLL for (int v = 0; v < V; ++v) {
        sums[p][v] = ByteMatmul::start(a(2 * p).initial[group], second(p).initial[group]);
      }
    }
    UNROLL for (int i = 0; i < kGroupWords; i += 2) {
      const int index = group * kGroupWords + i;
      next.fetch(index);
      next.fetch(index + 1);
      for_each_product<kPairs, V>(
          [&](int p) INLINE_LAMBDA {
            return ByteMatmul::inputs(a(2 * p).words + index, second(p).words + index);
          },
          [&](int v)
              INLINE_LAMBDA { return ByteMatmul::weights(word(index, v), word(index + 1, v)); },
          [&](int p, int v, Ints inputs, ByteMatmul::Weights weights)
              INLINE_LAMBDA { sums[p][v].add(weights, inputs); });
      forget_loads();
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) dots[r][v] = sums[r / 2][v].row(r % 2);
    }
  }
#endif
};

}  // namespace
}  // namespace stoker
