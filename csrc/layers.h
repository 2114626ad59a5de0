// The operations of a layer, other than products with weights.
#pragma once

#include "cpu.h"
#include "layer_kernels.h"

namespace stoker {

// Which rows of a step belong to which sequence, and where each sequence's keys lie.
struct Sequences {
  int count;
  const int32_t* starts;  // count + 1 of them.
  const int32_t* positions;
  const int32_t* slots;
  const int32_t* blocks;
  const int32_t* block_starts;
};

void attention(Cpu& cpu, const Attention& job, Rows keys, Rows values, const Sequences& sequences);

// Each run of `width` values in a row is normalised by itself.
void rms_norm(Cpu& cpu, Rows x, const float* gain, int width, float eps, Rows out);
void silu_mul(Cpu& cpu, Rows gate_up, Rows out);
void add(Cpu& cpu, Rows a, Rows b, Rows out);
void take(Cpu& cpu, Rows x, const int32_t* rows, Rows out);
// A row of angles is its cosines, then its sines.
void angles(Cpu& cpu, const int32_t* positions, const float* frequencies, float scale, Rows out);
void rotate(Cpu& cpu, Rows x, int head_dim, Rows angles, bool interleaved);

}  // namespace stoker
