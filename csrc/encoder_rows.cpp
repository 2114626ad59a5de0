// The part of an encoder's layers that lies between two attentions, in which no row reads another.
#include "encoder.h"
#include "matmul.h"

namespace stoker {
namespace {

BlockedView row_major(MatrixView view) { return {view.data, view.stride}; }

BlockedView from_row(BlockedView view, int row) {
  return {element_at(view, row, 0), view.row_stride, view.block_stride};
}

// Whether a matrix's input can be prepared a few columns at a time.
bool prepares_by_n_block(const PackedMatrix& matrix) {
  return !matrix.segments && !matrix.spec.act_order && matrix.inputs % kBlockN == 0;
}

// Some rows of a batch, and the scratch memory for them.
class RowBlock {
 public:
  RowBlock(CpuContext& ctx, int thread, MatrixView x, BlockedView qkv, MatrixView attended,
           const int32_t* positions)
      : ctx_(ctx),
        kernels_(ctx.kernels.layers),
        is_parallel_(thread == kAllThreads),
        scratch_(is_parallel_ ? ctx.shared_scratch : ctx.thread_scratch[thread]),
        x_(x),
        qkv_(qkv),
        attended_(attended),
        positions_(positions) {}

  void run(const EncoderLayer* done, const EncoderLayer* next) {
    allocate(done, next);
    if (done) run_mlp(*done);
    const auto finish_row = [&](int row) {
      if (done) add_residual(row, *done, done->mlp_norm);
    };
    if (!next) return for_each_row(finish_row);
    const bool normalizes = next->is_pre_norm && next->attention_norm.weight;
    const MatrixView a = prepare(normalizes ? branch_ : x_, next->qkv.matrix, [&](int row) {
      finish_row(row);
      if (normalizes) normalize(row, next->attention_norm, branch_);
    });
    linear(a, next->qkv, qkv_);
    if (next->cos_sin.data) for_each_row([&](int row) { apply_rope(row, *next); });
  }

 private:
  void allocate(const EncoderLayer* done, const EncoderLayer* next) {
    size_t a_stride = next ? prepared_stride(ctx_, next->qkv.matrix) : 0, up_stride = 0;
    if (done) {
      for (const LinearWeights* each : {&done->output, &done->up, &done->down}) {
        a_stride = std::max(a_stride, prepared_stride(ctx_, each->matrix));
      }
      const size_t floats = round_up(done->up.matrix.outputs, kPanel) | kPanel;
      up_stride = std::max(floats, prepared_stride(ctx_, done->down.matrix));
    }
    const int rows = x_.rows;
    prepared_ = scratch_.floats(rows * (a_stride + up_stride + x_.width));
    up_ = {prepared_ + rows * a_stride, rows, 0, up_stride};
    branch_ = {up_[rows], rows, x_.width, size_t(x_.width)};
  }

  // From the attention's result to the MLP's, which is left in `branch_`.
  void run_mlp(const EncoderLayer& layer) {
    linear(prepare(attended_, layer.output.matrix, [](int) {}), layer.output, row_major(branch_));
    MatrixView a = prepare(layer.is_pre_norm ? branch_ : x_, layer.up.matrix, [&](int row) {
      add_residual(row, layer, layer.attention_norm);
      if (layer.is_pre_norm) normalize(row, layer.mlp_norm, branch_);
    });
    if (prepares_by_n_block(layer.down.matrix)) {
      a = project_up_fused(a, layer);
    } else {
      linear(a, layer.up, row_major(up_));
      a = prepare(up_, layer.down.matrix, [&, width = layer.down.matrix.inputs](int row) {
        const float* multiplier = layer.is_gated ? up_[row] + width : nullptr;
        kernels_.activate(layer.activation, up_[row], multiplier, width, up_[row]);
      });
    }
    linear(a, layer.down, row_major(branch_));
  }

  // The up projection, each tile of which is activated and prepared for the down projection while
  // it is in the L1 cache. Returns the down projection's A.
  MatrixView project_up_fused(MatrixView a, const EncoderLayer& layer) {
    const MatmulKernels& kernels = ctx_.kernels.matmul;
    const int n_blocks = layer.down.matrix.inputs / kBlockN;
    const int words = kernels.a_words(layer.down.matrix) / n_blocks;
    MatrixView result = up_;
    if (words) result.stride = prepared_stride(ctx_, layer.down.matrix);
    for_each_tile(n_blocks, [&](int first, int rows, int n_block) {
      alignas(64) float tile[kBlockM * kBlockN], second[kBlockM * kBlockN];
      multiply(a, first, rows, layer.up, n_block, {tile, kBlockN, 0});
      if (layer.is_gated)
        multiply(a, first, rows, layer.up, n_blocks + n_block, {second, kBlockN, 0});
      kernels_.activate(layer.activation, tile, layer.is_gated ? second : nullptr, rows * kBlockN,
                        tile);
      if (words) {
        PackedMatrix one_row = layer.down.matrix;  // That takes the whole tile as its input.
        one_row.inputs = rows * kBlockN;
        kernels.prepare_a(one_row, tile, second);
      }
      const int width = words ? words : kBlockN;
      for (int row = 0; row < rows; ++row) {
        const float* from = (words ? second : tile) + row * width;
        float* to = result[first + row] + n_block * width;
        // In pieces of a fixed size, since a call of memcpy would cost more than the copy.
        for (int at = 0; at < width; at += 8) __builtin_memcpy(to + at, from + at, 32);
      }
    });
    return result;
  }

  // Completes each row of `in` with `make_row`, and returns it in the form that the matrix reads.
  template <class MakeRow>
  MatrixView prepare(MatrixView in, const PackedMatrix& matrix, MakeRow make_row) {
    const size_t stride = prepared_stride(ctx_, matrix);
    for_each_row([&](int row) {
      make_row(row);
      if (stride) ctx_.kernels.matmul.prepare_a(matrix, in[row], prepared_ + row * stride);
    });
    return stride ? MatrixView{prepared_, in.rows, in.width, stride} : in;
  }

  void linear(MatrixView a, const LinearWeights& weights, BlockedView out) {
    for_each_tile(ceil_div(weights.matrix.outputs, kBlockN), [&](int first, int rows, int n_block) {
      multiply(a, first, rows, weights, n_block, from_row(out, first));
    });
  }

  // One tile of a matmul. The result starts at the first row of `out`.
  void multiply(MatrixView a, int first, int rows, const LinearWeights& weights, int n_block,
                BlockedView out) {
    const MatmulArgs args{a[first],     a.stride, weights.matrix,
                          weights.bias, out,      ctx_.reads_in_order};
    ctx_.kernels.matmul.matmul(args, 0, rows, n_block, ceil_div(weights.matrix.outputs, kBlockN));
  }

  // Runs `body(first_row, rows, n_block)` for each tile of a matmul.
  template <class Body>
  void for_each_tile(int n_blocks, const Body& body) {
    const RowSplit split(x_.rows, 1);
    const auto run_task = [&](int task, int) {
      body(split.first(task / n_blocks), split.rows(task / n_blocks), task % n_blocks);
    };
    if (is_parallel_) return ctx_.pool.run(split.blocks * n_blocks, run_task);
    for (int task = 0; task < split.blocks * n_blocks; ++task) run_task(task, 0);
  }

  template <class Body>
  void for_each_row(const Body& body) {
    if (is_parallel_) return ctx_.for_each_row(x_.rows, 4 * x_.width, body);
    for (int row = 0; row < x_.rows; ++row) body(row);
  }

  // Adds a sublayer's result to the residual stream. `norm` is that sublayer's.
  void add_residual(int row, const EncoderLayer& layer, const NormWeights& norm) {
    kernels_.add(x_[row], branch_[row], x_.width, x_[row]);
    if (!layer.is_pre_norm && norm.weight) normalize(row, norm, x_);
  }

  void normalize(int row, const NormWeights& norm, MatrixView out) {
    kernels_.layer_norm(x_[row], norm.weight, norm.bias, norm.eps, x_.width, out[row]);
  }

  void apply_rope(int row, const EncoderLayer& layer) {
    const float* cos = layer.cos_sin[positions_[row]];
    const int pairs = layer.cos_sin.width / 2;
    for (int at = 0; at < 2 * attended_.width; at += layer.attention.head_dim) {
      kernels_.apply_rope(element_at(qkv_, row, at), cos, cos + pairs, pairs, false);
    }
  }

  CpuContext& ctx_;
  const LayerKernels& kernels_;
  const bool is_parallel_;
  ScratchBuffer& scratch_;
  const MatrixView x_;
  const BlockedView qkv_;
  const MatrixView attended_;
  const int32_t* const positions_;
  float* prepared_ = nullptr;
  MatrixView branch_{};  // A sublayer's result, or its normalized input.
  MatrixView up_{};
};

}  // namespace

void run_encoder_rows(CpuContext& ctx, int thread, const EncoderLayer* done,
                      const EncoderLayer* next, const EncoderActivations& all, int first,
                      int rows) {
  const auto part = [&](MatrixView view) {
    return MatrixView{view[first], rows, view.width, view.stride};
  };
  RowBlock(ctx, thread, part(all.x), from_row(all.qkv, first), part(all.attended),
           all.positions + first)
      .run(done, next);
}

}  // namespace stoker
