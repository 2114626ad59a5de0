// LoRA: each row of a batch gets the low-rank update of its own slot.
#pragma once

#include "cpu_context.h"
#include "lora_kernels.h"

namespace stoker {

// The slots of one layer, which is one or more projections of the same input. The tables are read
// when an operation runs, so a captured step sees the adapters that have been loaded since.
struct LoraLayer {
  Dtype type;
  int inputs, num_parts, num_slots;
  int max_rank;                 // Padded, as an update's is.
  const int32_t* part_offsets;  // Each projection's first output, and then the number of outputs.
  const LoraUpdate* updates;    // [num_slots][num_parts]
};

// Adds `scaling * B(A(x))` to `out`. `slots` has each row's slot, or a negative number for none.
void add_lora(CpuContext&, const LoraLayer&, const int32_t* slots, MatrixView x, MatrixView out);

// The same for embeddings, whose input is one id. An id outside the shard adds nothing.
void add_lora_embeddings(CpuContext&, const LoraLayer&, const int32_t* slots,
                         const int32_t* input_ids, int vocab_start, MatrixView out);

// Copies the rows of one slot.
void copy_slot_rows(CpuContext&, const int32_t* slots, int slot, MatrixView from, MatrixView to);

}  // namespace stoker
