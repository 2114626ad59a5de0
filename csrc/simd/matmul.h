// Some rows times one group of a packed matrix.
#pragma once

#include "coded.h"
#include "floats.h"
#include "integers.h"

namespace stoker {
namespace {

template <class W>
void multiply(const Matmul& job, int first_row, int rows, int group) {
  alignas(64) float sums[kMatmulRows][kGroup];
  const int steps = W::steps(job.weight.inputs), tiles = ceil_div(rows, W::rows);
  const char* header = group_at(job.weight, group);
  const bool streaming = tiles == 1 && W::one_pass(rows);
  const int slices = streaming ? 1 : ceil_div(steps, kSliceBytes / W::step_bytes);
  const int slice = ceil_div(steps, slices), fetches = W::fetches * kGroup / kPanel;

  for (int first = 0; first < steps; first += slice) {
    const int count = min(slice, steps - first);
    const char* right = header + W::header_bytes + size_t(first) * W::step_bytes;
    // The tiles share out the fetching of the next slice, so that memory never stands idle.
    const char* ahead = right + (streaming ? kStreamAhead : count * W::step_bytes);
    const int share = ceil_div(W::step_bytes, fetches * tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = tile_start(tile, tiles, rows);
      const float* left = job.x + (first_row + row) * job.x_stride + first * W::left_words;
      const Prefetch next{ahead + tile * share * count * fetches, share};
      with_rows<W::rows>(tile_start(tile + 1, tiles, rows) - row, [&](auto r) INLINED {
        W::template slice<r.value>(left, job.x_stride, right, count, first > 0, sums[row], next);
      });
    }
  }

  for (int row = 0; W::header_bytes && row < rows; ++row) {
    for (int at = 0; at < kGroup; at += kLanes) {
      store(sums[row] + at, load(sums[row] + at) * load(header + 4 * at));
    }
  }
  write_sums(job, first_row, rows, group, sums);
}

int left_words(const Matrix& weight);

// What a piece takes of a left row, in whole cache lines.
int piece_words(const Matrix& piece) {
  const int words = left_words(piece);
  return round_up(words ? words : piece.inputs, kPanel);
}

int left_words(const Matrix& weight) {
  if (weight.pieces) {
    int words = 0;
    for (int i = 0; i < weight.pieces; ++i) words += piece_words(pieces_of(weight)[i]);
    return words;
  }
  if (weight.coding.exact) return weight.coding.ordered ? weight.inputs : 0;
  if (weight.bits) return ceil_div(weight.inputs, kBlock) * kLeftBlockWords;
  return kBf16Dot && weight.type == Dtype::bf16 ? weight.inputs / 2 : 0;
}

void prepare_left(const Matrix& weight, const float* x, float* row) {
  const auto quantize = weight.bits == 8 ? quantize_left<8> : quantize_left<4>;
  if (weight.pieces) {
    for (int i = 0; i < weight.pieces; row += piece_words(pieces_of(weight)[i++])) {
      prepare_left(pieces_of(weight)[i], x, row);
    }
  } else if (!left_words(weight)) {
    __builtin_memcpy(row, x, sizeof(float) * weight.inputs);
  } else if (weight.coding.ordered) {
    const int32_t* order = order_of(weight);
    for (int at = 0; at < weight.inputs; at += kBlock) {
      float block[kBlock];
      float* gathered = weight.coding.exact ? row + at : block;
      const int count = min(kBlock, weight.inputs - at);
      for (int i = 0; i < count; ++i) gathered[i] = x[order[at + i]];
      if (!weight.coding.exact) quantize(block, count, row + at / kBlock * kLeftBlockWords);
    }
  } else if (weight.bits) {
    quantize(x, weight.inputs, row);
  } else {
    for (int at = 0; at < weight.inputs; at += kLanes) {
      Format<Dtype::bf16>::put_left(row, at, load_some(x + at, weight.inputs - at));
    }
  }
}

void matmul(const Matmul& job, int first_row, int rows, int group) {
  if (job.weight.pieces) {
    Matmul part = job;
    for (int i = 0; i < job.weight.pieces; ++i, part.x += piece_words(part.weight)) {
      part.weight = pieces_of(job.weight)[i];
      const bool holds = part.weight.first / kGroup <= group && group * kGroup < part.weight.last;
      if (holds) matmul(part, first_row, rows, group);
    }
    return;
  }
  if (job.weight.coding.span) return multiply_coded(job, first_row, rows, group);
  if (job.weight.bits == 8) return multiply<IntegerWeights<8>>(job, first_row, rows, group);
  if (job.weight.bits == 4) return multiply<IntegerWeights<4>>(job, first_row, rows, group);
  with_dtype(job.weight.type,
             [&](auto d) { multiply<FloatWeights<d.value>>(job, first_row, rows, group); });
}

}  // namespace
}  // namespace stoker
