// The gated delta net. Prompts go token by token too, so no way of cutting one changes a bit.
#include <cmath>

#include "layers.h"

namespace stoker {
namespace {

int channels_of(const StateCache& cache) {
  return 2 * cache.key_heads * cache.key_dim + cache.value_heads * cache.value_dim;
}

int history_floats(const StateCache& cache) {
  return round_up((cache.taps - 1) * channels_of(cache), kPanel);
}

// Convolves one head of queries, keys or values. A value head also finds its two rates, which
// follow the channels in each row of `mixed`.
void mix_head(Cpu& cpu, const Delta& job, const StateCache& cache, int sequence, int head,
              float* history, Rows mixed) {
  const int channels = channels_of(cache), past = cache.taps - 1;
  const int value = head - 2 * cache.key_heads, count = value < 0 ? cache.key_dim : cache.value_dim;
  const int at = value < 0 ? head * count : channels - (cache.value_heads - value) * count;
  const auto kept = [&](int slot, int age) {
    return cache.data + slot * slot_floats(cache) + age * channels + at;
  };
  std::vector<const float*> window(cache.taps);
  for (int age = 0; age < past; ++age, history += count) {
    const int source = job.sources[sequence];  // A copy, as it may be a target too.
    source < 0 ? std::fill_n(history, count, 0.0f) : std::copy_n(kept(source, age), count, history);
    window[age + 1] = history;
  }
  for (int row = job.starts[sequence]; row < job.starts[sequence + 1]; ++row) {
    std::copy(window.begin() + 1, window.end(), window.begin());
    window[past] = job.inputs[row] + at;
    float* out = mixed[row] + at;
    cpu.kernels.layers.convolve(window.data(), job.filter + at, channels, cache.taps, count, out);
    if (value < 0) {
      cpu.kernels.layers.normalise(out, count, head < cache.key_heads ? 1 / std::sqrt(count) : 1);
    } else {
      const float step = job.rates[row][cache.value_heads + value] + job.step_bias[value];
      const float softplus = step > 20 ? step : std::log1p(std::exp(step));
      mixed[row][channels + 2 * value] = std::exp(-job.speeds[value] * softplus);
      mixed[row][channels + 2 * value + 1] = 1 / (1 + std::exp(-job.rates[row][value]));
    }
    for (int age = 0; age < past && job.targets[row] >= 0; ++age) {
      std::copy_n(window[age + 1], count, kept(job.targets[row], age));
    }
  }
}

}  // namespace

size_t slot_floats(const StateCache& cache) {
  const size_t columns = cache.value_heads * round_up(cache.value_dim, kStrip);
  return history_floats(cache) + columns * cache.key_dim;
}

void delta_rule(Cpu& cpu, const Delta& job, const StateCache& cache, Rows out) {
  const int channels = channels_of(cache), heads = 2 * cache.key_heads + cache.value_heads;
  const size_t stride = (ceil_div(channels + 2 * cache.value_heads, kPanel) | 1) * kPanel;
  const Rows mixed{cpu.shared.floats(out.count * stride), out.count, channels, stride};
  cpu.pool.run(heads * job.sequences, [&](int task, int thread) {
    const int floats = cache.taps * std::max(cache.key_dim, cache.value_dim);
    mix_head(cpu, job, cache, task % job.sequences, task / job.sequences,
             cpu.scratch[thread].floats(floats), mixed);
  });

  const int strips = ceil_div(cache.value_dim, kStrip), strip_floats = cache.key_dim * kStrip;
  const int keys = cache.key_heads * cache.key_dim, group = cache.value_heads / cache.key_heads;
  cpu.pool.run(cache.value_heads * job.sequences, [&](int task, int thread) {
    const int sequence = task % job.sequences, head = task / job.sequences;
    float* spare = cpu.scratch[thread].floats(strip_floats);
    for (int strip = 0; strip < strips; ++strip) {
      const auto in_slot = [&](int slot) {
        const size_t offset = history_floats(cache) + size_t(head * strips + strip) * strip_floats;
        return slot < 0 ? spare : cache.data + slot * slot_floats(cache) + offset;
      };
      float* state = in_slot(job.sources[sequence]);
      if (state == spare) std::fill_n(spare, strip_floats, 0.0f);
      const int column = head * cache.value_dim + strip * kStrip;
      const int columns = std::min(kStrip, cache.value_dim - strip * kStrip);
      for (int row = job.starts[sequence]; row < job.starts[sequence + 1]; ++row) {
        const float* q = mixed[row] + head / group * cache.key_dim;
        const float* rates = mixed[row] + channels + 2 * head;
        float* next = in_slot(job.targets[row]);
        cpu.kernels.layers.delta_step(state, q, q + keys, cache.key_dim,
                                      mixed[row] + 2 * keys + column, columns, rates[0], rates[1],
                                      next, out[row] + column);
        state = next;
      }
    }
  });
}

}  // namespace stoker
