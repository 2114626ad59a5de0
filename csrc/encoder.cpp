// A text encoder's layers as one operation, so that a step returns to Python only once.
//
// Between two attentions no row depends on another. Given enough rows, a thread takes a block of
// them through all of that by itself, in its own cache. With fewer, the threads divide each
// matmul's outputs. The bits are the same.
#include "encoder.h"

#include <cmath>

#include "matmul.h"

namespace stoker {
namespace {

// Fewer rows than this would not repay every thread reading all the weights.
constexpr int kMinRowsPerThread = 48;
// The most queries of an attention task, which packs the keys for itself.
constexpr int kMaxTaskQueries = 16 * kEncoderQueryRows;
constexpr int kMinAttentionTasksPerThread = 8;

// How the queries, keys and values lie in `qkv`. If no head spans two N blocks, each block's rows
// are together, so that both the matmul and the attention go through memory in order.
BlockedView qkv_layout(const EncoderAttentionSpec& spec, MatrixView qkv) {
  const bool is_aligned =
      kBlockN % spec.head_dim == 0 && spec.num_heads * spec.head_dim % kBlockN == 0;
  return is_aligned ? BlockedView{qkv.data, kBlockN, size_t(qkv.rows) * kBlockN}
                    : BlockedView{qkv.data, qkv.stride};
}

// Some queries and heads of one sequence.
struct AttentionPart {
  int start, length;  // The sequence's rows.
  int first, last;
  int first_head, last_head;
};

std::vector<AttentionPart> split_attention(const CpuContext& ctx, EncoderBatch batch,
                                           int num_heads) {
  const int heads =
      std::max(1, batch.num_seqs * num_heads / (kMinAttentionTasksPerThread * ctx.pool.size()));
  std::vector<AttentionPart> parts;
  for (int seq = 0; seq < batch.num_seqs; ++seq) {
    const int start = batch.query_start_loc[seq], length = batch.query_start_loc[seq + 1] - start;
    const int size = round_up(ceil_div(length, ceil_div(length, kMaxTaskQueries)), kMaxTileRows);
    for (int first = 0; first < length; first += size) {
      for (int head = 0; head < num_heads; head += heads) {
        parts.push_back({start, length, first, std::min(length, first + size), head,
                         std::min(num_heads, head + heads)});
      }
    }
  }
  return parts;
}

// One layer's attention.
struct Attention {
  EncoderAttentionSpec spec;
  BlockedView q, k, v;
  MatrixView out;
  bool may_round;

  static Attention of(const EncoderLayer& layer, const EncoderActivations& all) {
    const auto third = [&](int index) {
      return BlockedView{element_at(all.qkv, 0, index * all.attended.width), all.qkv.row_stride,
                         all.qkv.block_stride};
    };
    const PackedMatrix& weights = segment_of(layer.qkv.matrix, 0);
    return {layer.attention, third(0),     third(1),
            third(2),        all.attended, weights.bits || weights.type == Dtype::bf16};
  }

  void run(CpuContext& ctx, int thread, const AttentionPart& part) const {
    EncoderAttentionTask task{};
    task.spec = spec;
    task.stride = q.row_stride;
    task.length = part.length;
    task.first = part.first;
    task.last = part.last;
    task.out_stride = out.stride;
    task.may_round = may_round;
    float* scratch = ctx.thread_scratch[thread].floats(scratch_floats(task));
    for (task.head = part.first_head; task.head < part.last_head; ++task.head) {
      const int at = task.head * spec.head_dim;
      task.q = element_at(q, part.start, at);
      task.k = element_at(k, part.start, at);
      task.v = element_at(v, part.start, at);
      task.next_head = element_at(q, part.start, at + spec.head_dim) - task.q;
      task.out = out[part.start] + at;
      ctx.kernels.layers.attend_encoder(task, scratch);
    }
  }

  void run(CpuContext& ctx, const std::vector<AttentionPart>& parts) const {
    ctx.pool.run(parts.size(), [&](int index, int thread) { run(ctx, thread, parts[index]); });
  }
};

// Waits until every task in [first, last) has been done for this many layers.
void wait_for(const std::atomic<int>* first, const std::atomic<int>* last, int num_layers) {
  for (; first < last; ++first) {
    while (first->load(std::memory_order_acquire) < num_layers) std::this_thread::yield();
  }
}

// Runs all layers as one job of row blocks and attention parts, with no barrier. Tasks start in
// order, and each waits only for earlier ones of its own sequences, which have mostly long ended.
void run_in_row_blocks(CpuContext& ctx, const std::vector<EncoderLayer>& layers,
                       const std::vector<AttentionPart>& parts, const EncoderActivations& all) {
  const RowSplit split(all.x.rows, ctx.pool.size());
  std::vector<int> starts(split.blocks);
  for (int block = 0; block < split.blocks; ++block) starts[block] = split.first(block);
  const auto blocks_starting_by = [&](int row) {
    return std::upper_bound(starts.begin(), starts.end(), row) - starts.begin();
  };
  const auto count_parts = [&](auto is_before) {
    return std::partition_point(parts.begin(), parts.end(), is_before) - parts.begin();
  };

  // For each block and each part, the layers for which it is done.
  std::vector<std::atomic<int>> blocks_done(split.blocks), parts_done(parts.size());
  const int num_layers = layers.size(), tasks_per_layer = split.blocks + parts.size();
  std::atomic<int> next_task{0};
  ctx.pool.run(num_layers * tasks_per_layer + split.blocks, [&](int, int thread) {
    const int task = next_task++, layer = task / tasks_per_layer, index = task % tasks_per_layer;
    if (index < split.blocks) {
      const int first = split.first(index), last = split.first(index + 1);
      wait_for(parts_done.data() +
                   count_parts([&](auto& part) { return part.start + part.length <= first; }),
               parts_done.data() + count_parts([&](auto& part) { return part.start < last; }),
               layer);
      run_encoder_rows(ctx, thread, layer ? &layers[layer - 1] : nullptr,
                       layer < num_layers ? &layers[layer] : nullptr, all, first, last - first);
      blocks_done[index].store(layer + 1, std::memory_order_release);
    } else {
      const AttentionPart& part = parts[index - split.blocks];
      wait_for(blocks_done.data() + blocks_starting_by(part.start) - 1,
               blocks_done.data() + blocks_starting_by(part.start + part.length - 1), layer + 1);
      Attention::of(layers[layer], all).run(ctx, thread, part);
      parts_done[index - split.blocks].store(layer + 1, std::memory_order_release);
    }
  });
}

}  // namespace

void encoder_attention(CpuContext& ctx, BlockedView q, BlockedView k, BlockedView v,
                       EncoderAttentionSpec spec, EncoderBatch batch, MatrixView out) {
  Attention{spec, q, k, v, out, false}.run(ctx, split_attention(ctx, batch, spec.num_heads));
}

void encoder_forward(CpuContext& ctx, const Encoder* encoder, EncoderBatch batch, MatrixView x,
                     MatrixView qkv, MatrixView attended) {
  const EncoderAttentionSpec& spec = encoder->layers[0].attention;
  const EncoderActivations all{x, qkv_layout(spec, qkv), attended, batch.positions};
  const std::vector<AttentionPart> parts = split_attention(ctx, batch, spec.num_heads);
  if (x.rows >= kMinRowsPerThread * ctx.pool.size()) {
    return run_in_row_blocks(ctx, encoder->layers, parts, all);
  }
  const EncoderLayer* done = nullptr;
  for (const EncoderLayer& layer : encoder->layers) {
    run_encoder_rows(ctx, kAllThreads, done, &layer, all, 0, x.rows);
    Attention::of(layer, all).run(ctx, parts);
    done = &layer;
  }
  run_encoder_rows(ctx, kAllThreads, done, nullptr, all, 0, x.rows);
}

void reduce_rows(CpuContext& ctx, Reduction reduction, MatrixView x, const int32_t* starts,
                 const int32_t* stops, MatrixView out) {
  const LayerKernels& kernels = ctx.kernels.layers;
  ctx.for_each_row(out.rows, x.rows / std::max(1, out.rows) * x.width, [&](int index) {
    float* result = out[index];
    std::copy_n(x[starts[index]], x.width, result);
    float total = 1;
    for (int row = starts[index] + 1; row < stops[index]; ++row) {
      if (reduction == Reduction::max) {
        std::transform(result, result + x.width, x[row], result,
                       [](float a, float b) { return a > b || std::isnan(a) ? a : b; });
      } else {
        const float weight = reduction == Reduction::mean ? 1 : row - starts[index] + 1;
        kernels.scale(x[row], weight, result, x.width, result);
        total += weight;
      }
    }
    kernels.scale(result, 1 / total, nullptr, x.width, result);
  });
}

}  // namespace stoker
