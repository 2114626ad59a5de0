// Splitting a step's attention into tasks. No split changes a bit of the result.
#include "layers.h"

namespace stoker {
namespace {

// Rows that pass over a segment while it is in L2.
constexpr int kTaskRows = 16 * kTileRows;
// With fewer tasks than this for each thread, the segments become tasks too.
constexpr int kTasksPerThread = 4;
constexpr size_t kMaxPartialFloats = 8 << 20;

std::vector<AttentionTask> plan(const Attention& job, const Sequences& sequences) {
  std::vector<AttentionTask> tasks;
  for (int head = 0; head < job.cache.heads; ++head) {
    for (int s = 0; s < sequences.count; ++s) {
      const int32_t* blocks = sequences.blocks + sequences.block_starts[s];
      const int token = sequences.starts[s], position = sequences.positions[token];
      const int all_rows = (sequences.starts[s + 1] - token) * job.group;
      for (int row = 0; row < all_rows; row += kTaskRows) {
        const int rows = std::min(kTaskRows, all_rows - row);
        const int oldest = job.window ? position + row / job.group + 1 - job.window : 0;
        const int first = std::max(0, oldest) / kSegment;
        const int last = job.horizons[token + (row + rows - 1) / job.group] / kSegment;
        tasks.push_back(
            {blocks, token, position, head, row, rows, first, last + 1 - first, nullptr});
      }
    }
  }
  return tasks;
}

}  // namespace

void attention(Cpu& cpu, const Attention& job, Rows keys, Rows values, const Sequences& sequences) {
  const Cache& cache = job.cache;
  // The cache is written first and is all that is read, so a chunk's own keys round like old ones.
  cpu.each_row(cache.heads * keys.count, 8 * cache.head_dim, [&](int i) {
    const int head = i / keys.count, token = i % keys.count, at = head * cache.head_dim;
    const int slot =
        slot_of(sequences.blocks_of(token), sequences.positions[token], cache.block_size);
    cpu.kernels.layers.store(cache, slot, head, keys[token] + at, values[token] + at);
  });

  const size_t state = cache.width + kPanel;
  const auto run = [&](const std::vector<AttentionTask>& tasks, auto kernel) {
    cpu.pool.run(tasks.size(), [&](int i, int thread) {
      kernel(job, tasks[i],
             cpu.scratch[thread].floats((2 * kTaskRows + kTileRows + kSegment) * state));
    });
  };
  std::vector<AttentionTask> tasks = plan(job, sequences);
  size_t states = 0, segments = 0;
  for (const AttentionTask& task : tasks) {
    states += task.rows * task.segments;
    segments += task.segments;
  }
  const bool enough =
      cpu.pool.size() == 1 || int(tasks.size()) >= kTasksPerThread * cpu.pool.size();
  if (enough || segments == tasks.size() || states * state > kMaxPartialFloats) {
    return run(tasks, cpu.kernels.layers.attend);
  }

  std::vector<AttentionTask> pieces;
  float* partials = cpu.shared.floats(states * state);
  for (AttentionTask& task : tasks) {
    task.partials = partials;
    for (int i = 0; i < task.segments; ++i, partials += task.rows * state) {
      AttentionTask& piece = pieces.emplace_back(task);
      piece.first_segment += i;
      piece.segments = 1;
      piece.partials = partials;
    }
  }
  run(pieces, cpu.kernels.layers.attend);
  run(tasks, cpu.kernels.layers.merge);
}

}  // namespace stoker
