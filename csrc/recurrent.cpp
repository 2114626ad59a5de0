// The short convolution and linear attention. A task takes one part of one sequence's state through
// the sequence's tokens, one by one, so chunking changes no bit.
#include "layers.h"

namespace stoker {
namespace {

constexpr int kConvChannels = 512;  // Channels in one task.
constexpr int kTileFloats = 4096;   // The part of a state in one task, which stays in L1.

}  // namespace

size_t slot_floats(const ConvCache& cache) {
  return size_t(cache.kernel_size - 1) * cache.channels;
}

size_t slot_floats(const LinearAttentionCache& cache) {
  return size_t(cache.num_v_heads) * cache.head_v_dim * cache.head_k_dim;
}

void causal_conv1d(CpuContext& ctx, MatrixView x, const float* weight, const ConvCache& cache,
                   const StateBatch& batch, MatrixView out) {
  const int past = cache.kernel_size - 1;
  ctx.pool.run(ceil_div(cache.channels, kConvChannels) * batch.num_seqs, [&](int task, int thread) {
    const int sequence = task % batch.num_seqs, at = task / batch.num_seqs * kConvChannels;
    const int count = std::min(kConvChannels, cache.channels - at);
    const auto cached_input = [&](int slot, int age) {
      return cache.data + slot * slot_floats(cache) + age * cache.channels + at;
    };
    // The state is copied, since the slot that is read may also be written.
    float* initial = ctx.thread_scratch[thread].floats(past * count);
    std::vector<const float*> window(cache.kernel_size);
    for (int age = 0; age < past; ++age, initial += count) {
      if (batch.read_slots[sequence] < 0) {
        std::fill_n(initial, count, 0.0f);
      } else {
        std::copy_n(cached_input(batch.read_slots[sequence], age), count, initial);
      }
      window[age + 1] = initial;
    }
    for (int row = batch.query_start_loc[sequence]; row < batch.query_start_loc[sequence + 1];
         ++row) {
      std::copy(window.begin() + 1, window.end(), window.begin());
      window[past] = x[row] + at;
      ctx.kernels.layers.causal_conv1d(window.data(), weight + at, cache.channels,
                                       cache.kernel_size, count, out[row] + at);
      for (int age = 0; age < past && batch.write_slots[row] >= 0; ++age) {
        std::copy_n(window[age + 1], count, cached_input(batch.write_slots[row], age));
      }
    }
  });
}

void linear_attention(CpuContext& ctx, const LinearAttentionInputs& in,
                      const LinearAttentionCache& cache, const StateBatch& batch, MatrixView out) {
  const int dim = cache.head_k_dim, tile_columns = ceil_div(kTileFloats, dim);
  // A tile lies within the columns of one key head.
  const int k_head_columns = cache.num_v_heads / cache.num_k_heads * cache.head_v_dim;
  const int k_head_tiles = ceil_div(k_head_columns, tile_columns);
  ctx.pool.run(cache.num_k_heads * k_head_tiles * batch.num_seqs, [&](int task, int thread) {
    const int sequence = task % batch.num_seqs, tile = task / batch.num_seqs;
    const int k_head = tile / k_head_tiles, offset = tile % k_head_tiles * tile_columns;
    const int first = k_head * k_head_columns + offset;
    LinearAttentionStep step;
    step.first_column = first;
    step.columns = std::min(tile_columns, k_head_columns - offset);
    step.head_k_dim = dim;
    step.head_v_dim = cache.head_v_dim;
    step.decay_per_channel = in.decay.width != cache.num_v_heads;

    float* scratch = ctx.thread_scratch[thread].floats(step.columns * dim);
    const auto in_slot = [&](int slot) {
      return slot < 0 ? scratch : cache.data + slot * slot_floats(cache) + size_t(first) * dim;
    };
    step.from = in_slot(batch.read_slots[sequence]);
    if (step.from == scratch) std::fill_n(scratch, step.columns * dim, 0.0f);
    for (int row = batch.query_start_loc[sequence]; row < batch.query_start_loc[sequence + 1];
         ++row) {
      step.to = in_slot(batch.write_slots[row]);
      step.is_non_temporal = dim % kPanel == 0 && batch.moves_state(sequence, row);
      step.q = in.q[row] + k_head * dim;
      step.k = in.k[row] + k_head * dim;
      step.v = in.v[row] + first;
      step.decay = in.decay[row];
      step.beta = in.beta.data ? in.beta[row] : nullptr;
      step.out = out[row] + first;
      ctx.kernels.layers.linear_attention_step(step);
      step.from = step.to;
    }
  });
}

}  // namespace stoker
