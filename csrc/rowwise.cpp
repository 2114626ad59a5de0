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

void silu_mul(Cpu& cpu, Rows gate_up, Rows out) {
  cpu.each_row(out.count, gate_up.width, [&](int row) {
    cpu.kernels.layers.silu_mul(gate_up[row], gate_up[row] + out.width, out.width, out[row]);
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

void rotate(Cpu& cpu, Rows x, int head_dim, Rows angles, bool interleaved) {
  const int pairs = angles.width / 2;
  cpu.each_row(x.count, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += head_dim) {
      cpu.kernels.layers.rotate(x[row] + at, angles[row], angles[row] + pairs, pairs, interleaved);
    }
  });
}

}  // namespace stoker
