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
  std::vector<EncoderLayer> layers;  // All have the same heads.
};

enum class Reduction : int { mean, max, weighted_mean };

// What passes from one part of the layers to the next, with a row for each token.
struct EncoderActivations {
  MatrixView x;
  BlockedView qkv;
  MatrixView attended;
  const int32_t* positions;
};

constexpr int kAllThreads = -1;

// For some rows, finishes the layer `done` and projects the queries, keys and values of `next`. At
// each end of the encoder, one of the two is null. `thread` is the caller's, or kAllThreads.
void run_encoder_rows(CpuContext& ctx, int thread, const EncoderLayer* done,
                      const EncoderLayer* next, const EncoderActivations& all, int first, int rows);
// `q`, `k` and `v` have the same strides, and each head is contiguous.
void encoder_attention(CpuContext& ctx, BlockedView q, BlockedView k, BlockedView v,
                       EncoderAttentionSpec spec, EncoderBatch batch, MatrixView out);
// Runs all layers on `x`, in place. `qkv` and `attended` are contiguous scratch, with a row for
// each token.
void encoder_forward(CpuContext& ctx, const Encoder* encoder, EncoderBatch batch, MatrixView x,
                     MatrixView qkv, MatrixView attended);
void reduce_rows(CpuContext& ctx, Reduction reduction, MatrixView x, const int32_t* starts,
                 const int32_t* stops, MatrixView out);

}  // namespace stoker
