// The layout of LoRA weights, and the table of kernels that multiply by them.
#pragma once

#include "kernels.h"

namespace stoker {

// A's inputs are padded with zeros to a multiple of this, so that they divide among the sums that
// `shrink` keeps apart.
constexpr int kLoraInputsMultiple = 16;

// One projection's update in one slot. A and B are stored in panels, each as
// [inputs / interleave][kPanel][interleave]. A's outputs are padded to whole panels, which are B's
// inputs, and B's outputs to a multiple of kBlockN.
struct LoraUpdate {
  const char *a, *b;
  int rank;  // Padded. 0 if the slot's adapter leaves the projection alone.
  float scaling;
};

// Some rows of a batch that use one slot.
struct LoraTile {
  int slot, count;
  int rows[kMaxTileRows];
};

struct LoraKernels {
  // Writes `scaling * A(x)` of the tile's rows to `low_rank`, whose rows are `update.rank` apart.
  // Needs kMaxTileRows * round_up(inputs, kLoraInputsMultiple) floats of scratch.
  void (*shrink)(Dtype, const LoraUpdate&, const LoraTile&, const float* x, size_t stride,
                 int inputs, float* low_rank, float* scratch);
  // Adds `B(low_rank)` to outputs [first, last) of the tile's rows. `first` is a multiple of
  // kBlockN. Needs kMaxTileRows * update.rank floats of scratch.
  void (*expand)(Dtype, const LoraUpdate&, const LoraTile&, const float* low_rank, int first,
                 int last, float* out, size_t stride, float* scratch);
};

}  // namespace stoker
