// Operations in which each row depends only on itself.
#include <cmath>

#include "layers.h"

namespace stoker {

void rms_norm(Cpu& cpu, Rows x, const float* gain, int width, float eps, Rows out) {
  cpu.each_row(x.count, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += width) {
      cpu.kernels.layers.rms_norm(x[row] + at, gain, eps, width, out[row] + at);
    }
  });
}

void layer_norm(Cpu& cpu, Rows x, const float* gain, const float* bias, float eps, Rows out) {
  cpu.each_row(x.count, x.width, [&](int row) {
    cpu.kernels.layers.layer_norm(x[row], gain, bias, eps, x.width, out[row]);
  });
}

void activate(Cpu& cpu, Activation kind, Rows x, Rows times, Rows out) {
  const LayerKernels& kernels = cpu.kernels.layers;
  cpu.each_row(out.count, 2 * out.width, [&](int row) {
    if (x.width == out.width) {
      return kernels.activate(kind, x[row], times.data ? times[row] : nullptr, x.width, out[row]);
    }
    float gate;
    kernels.activate(kind, x[row], nullptr, 1, &gate);
    kernels.scale(times[row], gate, nullptr, out.width, out[row]);
  });
}

void scale(Cpu& cpu, Rows x, float factor, Rows out) {
  cpu.each_row(x.count, x.width, [&](int row) {
    cpu.kernels.layers.scale(x[row], factor, nullptr, x.width, out[row]);
  });
}

void columns(Cpu& cpu, Rows x, const int32_t* order, Rows out) {
  cpu.each_row(out.count, out.width, [&](int row) {
    for (int i = 0; i < out.width; ++i) out[row][i] = x[row][order[i]];
  });
}

void add(Cpu& cpu, Rows a, Rows b, Rows out) {
  cpu.each_row(out.count, out.width,
               [&](int row) { cpu.kernels.layers.add(a[row], b[row], out.width, out[row]); });
}

void take(Cpu& cpu, Rows x, const int32_t* rows, Rows out) {
  cpu.each_row(out.count, out.width,
               [&](int row) { std::copy_n(x[rows[row]], out.width, out[row]); });
}

void angles(Cpu& cpu, const int32_t* positions, const float* frequencies, float scale, Rows out) {
  const int pairs = out.width / 2;
  cpu.each_row(out.count, 32 * out.width, [&](int row) {
    for (int j = 0; j < pairs; ++j) {
      // Rounded to float, as in training.
      const float angle = float(positions[row]) * frequencies[j];
      out[row][j] = std::cos(angle) * scale;
      out[row][pairs + j] = std::sin(angle) * scale;
    }
  });
}

void rotate(Cpu& cpu, Rows x, int head_dim, int skip, Rows angles, bool interleaved) {
  const int pairs = angles.width / 2;
  cpu.each_row(x.count, x.width, [&](int row) {
    for (int at = skip; at < x.width; at += head_dim) {
      cpu.kernels.layers.rotate(x[row] + at, angles[row], angles[row] + pairs, pairs, interleaved);
    }
  });
}

}  // namespace stoker
