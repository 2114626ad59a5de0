// Operations in which each row depends only on itself.
#include <cmath>

#include "cpu.h"

namespace stoker {

void Cpu::rms_norm(Rows x, const float* gain, int width, float eps, Rows out) {
  each_row(x.count, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += width) {
      kernels_.rms_norm(x[row] + at, gain, eps, width, out[row] + at);
    }
  });
}

void Cpu::silu_mul(Rows gate_up, Rows out) {
  each_row(out.count, gate_up.width, [&](int row) {
    kernels_.silu_mul(gate_up[row], gate_up[row] + out.width, out.width, out[row]);
  });
}

void Cpu::add(Rows a, Rows b, Rows out) {
  each_row(out.count, out.width,
           [&](int row) { kernels_.add(a[row], b[row], out.width, out[row]); });
}

void Cpu::take(Rows x, const int32_t* rows, Rows out) {
  each_row(out.count, out.width, [&](int row) { std::copy_n(x[rows[row]], out.width, out[row]); });
}

void Cpu::angles(const int32_t* positions, const float* frequencies, float scale, Rows out) {
  const int pairs = out.width / 2;
  each_row(out.count, 32 * out.width, [&](int row) {
    for (int j = 0; j < pairs; ++j) {
      // Rounded to float, as in training.
      const float angle = float(positions[row]) * frequencies[j];
      out[row][j] = std::cos(angle) * scale;
      out[row][pairs + j] = std::sin(angle) * scale;
    }
  });
}

void Cpu::rotate(Rows x, int head_dim, Rows angles, bool interleaved) {
  const int pairs = angles.width / 2;
  each_row(x.count, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += head_dim) {
      kernels_.rotate(x[row] + at, angles[row], angles[row] + pairs, pairs, interleaved);
    }
  });
}

}  // namespace stoker
