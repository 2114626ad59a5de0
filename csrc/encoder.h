// A text encoder's operations. ops/interface/encoder.py defines each.
#pragma once

#include "cpu_context.h"
#include "layer_kernels.h"
#include "matmul_kernels.h"

namespace stoker {

struct EncoderBatch {
  int num_seqs;
  const int32_t* query_start_loc;
  const int32_t* positions;
};

struct LinearWeights {
  PackedMatrix matrix;
  const float* bias;  // May be null.
};

struct NormWeights {
  const float *weight, *bias;  // If null, there is no norm.
  float eps;
};

struct EncoderLayer {
  EncoderAttentionSpec attention;
  LinearWeights qkv, output, up, down;
  NormWeights attention_norm, mlp_norm;
  Activation activation;
  bool is_pre_norm, is_gated;
  MatrixView cos_sin;  // Null without RoPE.
};

struct Encoder {
  std::vector<EncoderLayer> layers;
};

enum class Reduction : int { mean, max, weighted_mean };

// `q`, `k` and `v` have the same strides, and each head is contiguous. With `may_round`, the
// products may be in bfloat16.
void encoder_attention(CpuContext& ctx, BlockedView q, BlockedView k, BlockedView v,
                       EncoderAttentionSpec spec, EncoderBatch batch, bool may_round,
                       MatrixView out);
// Runs all layers on `x`, in place. `qkv` and `attended` are contiguous scratch, with a row for
// each token.
void encoder_forward(CpuContext& ctx, const Encoder* encoder, EncoderBatch batch, MatrixView x,
                     MatrixView qkv, MatrixView attended);
void reduce_rows(CpuContext& ctx, Reduction reduction, MatrixView x, const int32_t* starts,
                 const int32_t* stops, MatrixView out);

}  // namespace stoker
