// The gated delta net. Prompts are processed token by token too, so chunking changes no bit.
#include <cmath>

#include "layers.h"

namespace stoker {
namespace {

int conv_dim_of(const RecurrentCache& cache) {
  return 2 * cache.num_k_heads * cache.head_k_dim + cache.num_v_heads * cache.head_v_dim;
}

int conv_state_floats(const RecurrentCache& cache) {
  return round_up((cache.conv_kernel_size - 1) * conv_dim_of(cache), kPanel);
}

// Runs the causal convolution for one head of queries, keys or values. A value head also computes
// its decay and beta, which follow the channels in each row of `convolved`.
void convolve_head(CpuContext& ctx, const GatedDeltaArgs& args, const RecurrentCache& cache,
                   int sequence, int head, float* conv_state, MatrixView convolved) {
  const int conv_dim = conv_dim_of(cache), past = cache.conv_kernel_size - 1;
  const int v_head = head - 2 * cache.num_k_heads;
  const int count = v_head < 0 ? cache.head_k_dim : cache.head_v_dim;
  const int at = v_head < 0 ? head * count : conv_dim - (cache.num_v_heads - v_head) * count;
  const auto cached_input = [&](int slot, int age) {
    return cache.data + slot * slot_floats(cache) + age * conv_dim + at;
  };
  std::vector<const float*> window(cache.conv_kernel_size);
  for (int age = 0; age < past; ++age, conv_state += count) {
    // The conv state is copied, since the slot that is read may also be written.
    const int source = args.batch.read_slots[sequence];
    if (source < 0) {
      std::fill_n(conv_state, count, 0.0f);
    } else {
      std::copy_n(cached_input(source, age), count, conv_state);
    }
    window[age + 1] = conv_state;
  }
  for (int row = args.batch.query_start_loc[sequence];
       row < args.batch.query_start_loc[sequence + 1]; ++row) {
    std::copy(window.begin() + 1, window.end(), window.begin());
    window[past] = args.mixed_qkv[row] + at;
    float* out = convolved[row] + at;
    ctx.kernels.layers.causal_conv1d_silu(window.data(), args.conv_weight + at, conv_dim,
                                          cache.conv_kernel_size, count, out);
    if (v_head < 0) {
      ctx.kernels.layers.l2_normalize(out, count,
                                      head < cache.num_k_heads ? 1 / std::sqrt(count) : 1);
    } else {
      const float dt = args.gates[row][cache.num_v_heads + v_head] + args.dt_bias[v_head];
      const float softplus = dt > 20 ? dt : std::log1p(std::exp(dt));
      convolved[row][conv_dim + 2 * v_head] = std::exp(-args.decay[v_head] * softplus);
      convolved[row][conv_dim + 2 * v_head + 1] = 1 / (1 + std::exp(-args.gates[row][v_head]));
    }
    for (int age = 0; age < past && args.batch.write_slots[row] >= 0; ++age) {
      std::copy_n(window[age + 1], count, cached_input(args.batch.write_slots[row], age));
    }
  }
}

}  // namespace

size_t slot_floats(const RecurrentCache& cache) {
  const size_t columns = cache.num_v_heads * round_up(cache.head_v_dim, kStateStrip);
  return conv_state_floats(cache) + columns * cache.head_k_dim;
}

void gated_delta_rule(CpuContext& ctx, const GatedDeltaArgs& args, const RecurrentCache& cache,
                      MatrixView out) {
  const int conv_dim = conv_dim_of(cache), heads = 2 * cache.num_k_heads + cache.num_v_heads;
  const size_t stride = (ceil_div(conv_dim + 2 * cache.num_v_heads, kPanel) | 1) * kPanel;
  const MatrixView convolved{ctx.shared_scratch.floats(out.rows * stride), out.rows, conv_dim,
                             stride};
  ctx.pool.run(heads * args.batch.num_seqs, [&](int task, int thread) {
    const int floats = cache.conv_kernel_size * std::max(cache.head_k_dim, cache.head_v_dim);
    convolve_head(ctx, args, cache, task % args.batch.num_seqs, task / args.batch.num_seqs,
                  ctx.thread_scratch[thread].floats(floats), convolved);
  });

  const int strips = ceil_div(cache.head_v_dim, kStateStrip);
  const int strip_floats = cache.head_k_dim * kStateStrip;
  const int k_channels = cache.num_k_heads * cache.head_k_dim;
  const int v_heads_per_k_head = cache.num_v_heads / cache.num_k_heads;
  ctx.pool.run(cache.num_v_heads * args.batch.num_seqs, [&](int task, int thread) {
    const int sequence = task % args.batch.num_seqs, head = task / args.batch.num_seqs;
    float* scratch_state = ctx.thread_scratch[thread].floats(strip_floats);
    for (int strip = 0; strip < strips; ++strip) {
      const auto in_slot = [&](int slot) {
        const size_t offset =
            conv_state_floats(cache) + size_t(head * strips + strip) * strip_floats;
        return slot < 0 ? scratch_state : cache.data + slot * slot_floats(cache) + offset;
      };
      float* state = in_slot(args.batch.read_slots[sequence]);
      if (state == scratch_state) std::fill_n(scratch_state, strip_floats, 0.0f);
      const int column = head * cache.head_v_dim + strip * kStateStrip;
      const int columns = std::min(kStateStrip, cache.head_v_dim - strip * kStateStrip);
      for (int row = args.batch.query_start_loc[sequence];
           row < args.batch.query_start_loc[sequence + 1]; ++row) {
        const float* q = convolved[row] + head / v_heads_per_k_head * cache.head_k_dim;
        const float* gates = convolved[row] + conv_dim + 2 * head;
        float* next = in_slot(args.batch.write_slots[row]);
        const bool has_next_strip = state != scratch_state && strip + 1 < strips;
        const float* ahead = has_next_strip ? state + strip_floats : state;
        ctx.kernels.layers.gated_delta_step(
            state, q, q + k_channels, cache.head_k_dim, convolved[row] + 2 * k_channels + column,
            columns, gates[0], gates[1], next, args.batch.moves_state(sequence, row), ahead,
            out[row] + column);
        state = next;
      }
    }
  });
}

}  // namespace stoker
