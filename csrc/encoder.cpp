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

// A row block or an attention part, which runs once for each layer.
struct Node {
  int first_input, last_input;  // The nodes of the other kind that share a sequence with it.
  // Stage 2i is the row blocks before attention i, and stage 2i + 1 that attention. This is the
  // node's next stage, or while that runs, its complement.
  std::atomic<int> stage;
};

// Waits for a node whose inputs are complete, and takes the earliest. Returns its index and stage.
std::pair<int, int> claim_node(std::vector<Node>& nodes, int num_stages) {
  for (;; std::this_thread::yield()) {
    int best = -1, best_stage = num_stages;
    for (int index = 0; index < int(nodes.size()); ++index) {
      const Node& node = nodes[index];
      const int stage = node.stage;
      const auto is_ahead = [&](const Node& input) { return input.stage > stage; };
      if (stage >= 0 && stage < best_stage &&
          std::all_of(nodes.begin() + node.first_input, nodes.begin() + node.last_input,
                      is_ahead)) {
        best = index;
        best_stage = stage;
      }
    }
    if (best >= 0 && nodes[best].stage.compare_exchange_strong(best_stage, ~best_stage)) {
      return {best, best_stage};
    }
  }
}

// Runs all layers as one job of row blocks and attention parts. There is no barrier, so a thread
// that is slow or descheduled holds up only the sequences of its own task.
void run_in_row_blocks(CpuContext& ctx, const std::vector<EncoderLayer>& layers,
                       const std::vector<AttentionPart>& parts, const EncoderActivations& all) {
  const RowSplit split(all.x.rows, ctx.pool.size());
  const int num_blocks = split.blocks, num_parts = parts.size(), num_layers = layers.size();
  std::vector<Node> nodes(num_blocks + num_parts);
  const auto link = [&](int node, int input) {
    if (!nodes[node].last_input) nodes[node].first_input = input;
    nodes[node].last_input = input + 1;
  };
  for (int part = 0, first_block = 0; part < num_parts; ++part) {
    const int start = parts[part].start, stop = start + parts[part].length;
    while (split.first(first_block + 1) <= start) ++first_block;
    for (int block = first_block; split.first(block) < stop; ++block) {
      link(block, num_blocks + part);
      link(num_blocks + part, block);
    }
    nodes[num_blocks + part].stage = 1;
  }
  ctx.pool.run(num_layers * nodes.size() + num_blocks, [&](int, int thread) {
    const auto [index, stage] = claim_node(nodes, 2 * num_layers + 1);
    const int layer = stage / 2;
    if (index < num_blocks) {
      run_encoder_rows(ctx, thread, layer ? &layers[layer - 1] : nullptr,
                       layer < num_layers ? &layers[layer] : nullptr, all, split.first(index),
                       split.rows(index));
    } else {
      Attention::of(layers[layer], all).run(ctx, thread, parts[index - num_blocks]);
    }
    nodes[index].stage = stage + 2;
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
