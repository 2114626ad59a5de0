// Row-wise operations: norms, activations, RoPE and gathers.
#include <cmath>

#include "layers.h"

namespace stoker {

void rms_norm(CpuContext& ctx, MatrixView x, const float* weight, int width, float eps,
              MatrixView out) {
  ctx.for_each_row(x.rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += width) {
      ctx.kernels.layers.rms_norm(x[row] + at, weight, eps, width, out[row] + at);
    }
  });
}

void layer_norm(CpuContext& ctx, MatrixView x, const float* weight, const float* bias, float eps,
                MatrixView out) {
  ctx.for_each_row(x.rows, x.width, [&](int row) {
    ctx.kernels.layers.layer_norm(x[row], weight, bias, eps, x.width, out[row]);
  });
}

void activate(CpuContext& ctx, Activation activation, MatrixView x, MatrixView multiplier,
              MatrixView out) {
  const LayerKernels& kernels = ctx.kernels.layers;
  ctx.for_each_row(out.rows, 2 * out.width, [&](int row) {
    if (x.width == out.width) {
      return kernels.activate(activation, x[row], multiplier.data ? multiplier[row] : nullptr,
                              x.width, out[row]);
    }
    float gate;
    kernels.activate(activation, x[row], nullptr, 1, &gate);
    kernels.scale(multiplier[row], gate, nullptr, out.width, out[row]);
  });
}

void scale(CpuContext& ctx, MatrixView x, float factor, MatrixView out) {
  ctx.for_each_row(x.rows, x.width, [&](int row) {
    ctx.kernels.layers.scale(x[row], factor, nullptr, x.width, out[row]);
  });
}

void permute_columns(CpuContext& ctx, MatrixView x, const int32_t* perm, MatrixView out) {
  ctx.for_each_row(out.rows, out.width, [&](int row) {
    for (int i = 0; i < out.width; ++i) out[row][i] = x[row][perm[i]];
  });
}

void add(CpuContext& ctx, MatrixView a, MatrixView b, MatrixView out) {
  ctx.for_each_row(out.rows, out.width,
                   [&](int row) { ctx.kernels.layers.add(a[row], b[row], out.width, out[row]); });
}

void index_select(CpuContext& ctx, MatrixView x, const int32_t* indices, MatrixView out) {
  ctx.for_each_row(out.rows, out.width,
                   [&](int row) { std::copy_n(x[indices[row]], out.width, out[row]); });
}

void cos_sin(CpuContext& ctx, const int32_t* positions, const float* inv_freq, float scale,
             MatrixView out) {
  const int pairs = out.width / 2;
  ctx.for_each_row(out.rows, 32 * out.width, [&](int row) {
    for (int j = 0; j < pairs; ++j) {
      // The angle is rounded to float32, as in training.
      const float angle = float(positions[row]) * inv_freq[j];
      out[row][j] = std::cos(angle) * scale;
      out[row][pairs + j] = std::sin(angle) * scale;
    }
  });
}

void apply_rope(CpuContext& ctx, MatrixView x, int head_dim, int rope_offset, MatrixView cos_sin,
                bool interleaved) {
  const int pairs = cos_sin.width / 2;
  ctx.for_each_row(x.rows, x.width, [&](int row) {
    for (int at = rope_offset; at < x.width; at += head_dim) {
      ctx.kernels.layers.apply_rope(x[row] + at, cos_sin[row], cos_sin[row] + pairs, pairs,
                                    interleaved);
    }
  });
}

}  // namespace stoker
