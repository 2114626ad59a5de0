// The drivers of every operation of a layer other than `linear` and `embed`. ops/interface
// documents what each computes.
#pragma once

#include "cpu_context.h"
#include "layer_kernels.h"
#include "matmul_kernels.h"

namespace stoker {

// Which rows of a batch belong to which sequence, and each sequence's block table.
struct PagedBatch {
  int num_seqs;
  const int32_t* query_start_loc;  // Each sequence's first row, and then the number of rows.
  const int32_t* positions;
  const int32_t* blocks;  // All block tables, one after another.
  const int32_t* block_table_offsets;

  const int32_t* block_table_of(int token) const {
    return blocks + block_table_offsets[std::upper_bound(query_start_loc,
                                                         query_start_loc + num_seqs, token) -
                                        query_start_loc - 1];
  }
};

// The index in the cache of the token at this position.
inline size_t slot_of(const int32_t* blocks, int position, int block_size) {
  return size_t(blocks[position / block_size]) * block_size + position % block_size;
}

void write_kv(CpuContext& ctx, MatrixView keys, MatrixView values, const KvCache& cache,
              const PagedBatch& batch);
void attention(CpuContext& ctx, const AttentionArgs& args, MatrixView keys, MatrixView values,
               const PagedBatch& batch);

// For each token, the positions that sparse attention reads: up to `top_k`, in ascending order. If
// `positions` is null, a token reads every earlier position.
struct TopkIndices {
  int32_t* positions;
  int top_k;
};

void indexer_topk(CpuContext& ctx, MatrixView q, MatrixView keys, MatrixView weights,
                  const KvCache& cache, const PagedBatch& batch, TopkIndices out);

struct MlaInputs {
  MatrixView q_absorbed;  // `kv_lora_rank` values for each head.
  MatrixView queries;     // Each head ends with its RoPE part.
  MatrixView kv_c, k_pe;
};

void mla_attention(CpuContext& ctx, const MlaInputs& in, TopkIndices topk, const MlaCache& cache,
                   const PagedBatch& batch, float scale, MatrixView out);

// Which rows of a batch belong to which sequence, and their state slots. A negative slot means
// none.
struct StateBatch {
  int num_seqs;
  const int32_t* query_start_loc;  // Each sequence's first row, and then the number of rows.
  const int32_t* read_slots;       // For each sequence, the slot with its initial state.
  const int32_t* write_slots;      // For each row, the slot that receives the state after it.

  // Whether this row leaves the sequence's last state in another slot than its first came from.
  // An ordinary store would read that slot too, which is half as much memory traffic again.
  bool moves_state(int sequence, int row) const {
    const int slot = write_slots[row];
    return row + 1 == query_start_loc[sequence + 1] && slot >= 0 && slot != read_slots[sequence];
  }
};

struct GatedDeltaArgs {
  MatrixView mixed_qkv;  // Before the convolution.
  MatrixView gates;      // Each value head's beta, and then each one's dt.
  const float *conv_weight, *decay, *dt_bias;
  StateBatch batch;
};

size_t slot_floats(const RecurrentCache& cache);
void gated_delta_rule(CpuContext& ctx, const GatedDeltaArgs& args, const RecurrentCache& cache,
                      MatrixView out);

size_t slot_floats(const ConvCache& cache);
void causal_conv1d(CpuContext& ctx, MatrixView x, const float* weight, const ConvCache& cache,
                   const StateBatch& batch, MatrixView out);

struct LinearAttentionInputs {
  MatrixView q, k, v, decay;
  MatrixView beta;  // Its `data` may be null.
};

size_t slot_floats(const LinearAttentionCache& cache);
void linear_attention(CpuContext& ctx, const LinearAttentionInputs& in,
                      const LinearAttentionCache& cache, const StateBatch& batch, MatrixView out);

struct MatrixStack {
  std::vector<PackedMatrix> matrices;  // All of one shape.
};

struct RoutingConfig {
  int top_k;
  bool renormalize, use_sigmoid;
  int num_expert_groups, topk_groups;
  float routed_scaling_factor;
};

void select_experts(CpuContext& ctx, MatrixView logits, const float* bias, RoutingConfig routing,
                    int32_t* topk_ids, MatrixView topk_weights);
void fused_moe(CpuContext& ctx, MatrixView x, const int32_t* topk_ids, MatrixView topk_weights,
               const MatrixStack* gate_up, const MatrixStack* down, int first_expert,
               MatrixView out);
// A row of `x` has one input for all its experts, or one for each.
void grouped_linear(CpuContext& ctx, MatrixView x, const int32_t* topk_ids, int top_k,
                    const MatrixStack* experts, int first_expert, MatrixView out);
// Multiplies the start of head i of each row by matrix i.
void bmm(CpuContext& ctx, MatrixView x, const MatrixStack* heads, MatrixView out);

// Normalizes each run of `width` values in a row separately.
void rms_norm(CpuContext& ctx, MatrixView x, const float* weight, int width, float eps,
              MatrixView out);
void layer_norm(CpuContext& ctx, MatrixView x, const float* weight, const float* bias, float eps,
                MatrixView out);
// `multiplier.data` may be null. If `x` has one column, it scales a whole row of `multiplier`.
void activate(CpuContext& ctx, Activation activation, MatrixView x, MatrixView multiplier,
              MatrixView out);
void add(CpuContext& ctx, MatrixView a, MatrixView b, MatrixView out);
void scale(CpuContext& ctx, MatrixView x, float factor, MatrixView out);
void index_select(CpuContext& ctx, MatrixView x, const int32_t* indices, MatrixView out);
void permute_columns(CpuContext& ctx, MatrixView x, const int32_t* perm, MatrixView out);
// A row of `cos_sin` holds the cosines, then the sines.
void cos_sin(CpuContext& ctx, const int32_t* positions, const float* inv_freq, float scale,
             MatrixView out);
void apply_rope(CpuContext& ctx, MatrixView x, int head_dim, int rope_offset, MatrixView cos_sin,
                bool interleaved);

}  // namespace stoker
