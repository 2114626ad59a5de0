// The operations of a layer, other than plain products with weights.
#pragma once

#include "cpu.h"
#include "layer_kernels.h"
#include "matrix_kernels.h"

namespace stoker {

// Which rows of a step belong to which sequence, and where each sequence's keys lie.
struct Sequences {
  int count;
  const int32_t* starts;  // count + 1 of them.
  const int32_t* positions;
  const int32_t* blocks;
  const int32_t* block_starts;

  const int32_t* blocks_of(int token) const {
    return blocks + block_starts[std::upper_bound(starts, starts + count, token) - starts - 1];
  }
};

inline size_t slot_of(const int32_t* blocks, int position, int block_size) {
  return size_t(blocks[position / block_size]) * block_size + position % block_size;
}

void attention(Cpu& cpu, const Attention& job, Rows keys, Rows values, const Sequences& sequences);

// For each token, up to `count` positions in rising order. With none, a token reads all before it.
struct Chosen {
  int32_t* positions;
  int count;
};

void choose_keys(Cpu& cpu, Rows q, Rows keys, Rows weights, const Cache& cache,
                 const Sequences& sequences, Chosen out);

struct LatentInputs {
  Rows absorbed;  // `rank` values for each head.
  Rows queries;   // Each head ends with its rotated part.
  Rows latents, keys;
};

void latent_attention(Cpu& cpu, const LatentInputs& in, Chosen chosen, const LatentCache& cache,
                      const Sequences& sequences, float scale, Rows out);

struct Delta {
  Rows inputs;  // The channels.
  Rows rates;   // A strength for each value head, and then a step for each.
  const float *filter, *speeds, *step_bias;
  int sequences;
  // Each sequence's first row and the slot that it starts from, and the slot that is to hold the
  // state after each row. A negative slot is none.
  const int32_t *starts, *sources, *targets;
};

size_t slot_floats(const StateCache& cache);
void delta_rule(Cpu& cpu, const Delta& job, const StateCache& cache, Rows out);

struct Stack {
  std::vector<Matrix> matrices;  // All of one shape.
};

struct Routing {
  int chosen;
  bool normalise, sigmoid;
  int groups, kept_groups;
  float scale;
};

void route(Cpu& cpu, Rows logits, const float* bias, Routing routing, int32_t* chosen,
           Rows weights);
void experts(Cpu& cpu, Rows x, const int32_t* chosen, Rows weights, const Stack* gate_up,
             const Stack* down, int lowest, Rows out);
// Each matrix takes its inputs from the start of one head of a row.
void by_head(Cpu& cpu, Rows x, const Stack* heads, Rows out);

// Each run of `width` values in a row is normalised by itself.
void rms_norm(Cpu& cpu, Rows x, const float* gain, int width, float eps, Rows out);
void layer_norm(Cpu& cpu, Rows x, const float* gain, const float* bias, float eps, Rows out);
// `times` may have no data. A row of one value multiplies a whole row of it.
void activate(Cpu& cpu, Activation kind, Rows x, Rows times, Rows out);
void add(Cpu& cpu, Rows a, Rows b, Rows out);
void scale(Cpu& cpu, Rows x, float factor, Rows out);
void take(Cpu& cpu, Rows x, const int32_t* rows, Rows out);
void columns(Cpu& cpu, Rows x, const int32_t* order, Rows out);
// A row of angles is its cosines, then its sines.
void angles(Cpu& cpu, const int32_t* positions, const float* frequencies, float scale, Rows out);
void rotate(Cpu& cpu, Rows x, int head_dim, int skip, Rows angles, bool interleaved);

}  // namespace stoker
