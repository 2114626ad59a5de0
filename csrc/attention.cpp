// Paged attention: writes the new keys and values, and splits the work into tasks. No way of
// splitting changes a bit of the result.
#include "layers.h"

namespace stoker {
namespace {

// Query rows in a task. They all read a KV segment while it is in L2.
constexpr int kTaskRows = 16 * kMaxTileRows;
// With fewer tasks than this for each thread, each KV segment becomes a task too (split-KV).
constexpr int kTasksPerThread = 4;
constexpr size_t kMaxPartialFloats = 8 << 20;

std::vector<AttentionTask> make_tasks(const AttentionArgs& args, const PagedBatch& batch) {
  std::vector<AttentionTask> tasks;
  for (int head = 0; head < args.cache.heads; ++head) {
    for (int s = 0; s < batch.num_seqs; ++s) {
      const int32_t* blocks = batch.blocks + batch.block_table_offsets[s];
      const int token = batch.query_start_loc[s], position = batch.positions[token];
      const int all_rows = (batch.query_start_loc[s + 1] - token) * args.queries_per_kv;
      for (int row = 0; row < all_rows; row += kTaskRows) {
        const int rows = std::min(kTaskRows, all_rows - row);
        const int first = window_start(args, position + row / args.queries_per_kv) / kKvSegment;
        const int last =
            args.last_visible[token + (row + rows - 1) / args.queries_per_kv] / kKvSegment;
        tasks.push_back(
            {blocks, token, position, head, row, rows, first, last + 1 - first, nullptr});
      }
    }
  }
  return tasks;
}

}  // namespace

void attention(CpuContext& ctx, const AttentionArgs& args, MatrixView keys, MatrixView values,
               const PagedBatch& batch) {
  const KvCache& cache = args.cache;
  // Keys and values are written first and read only from the cache, so that a chunk's own keys are
  // rounded exactly like earlier ones.
  ctx.for_each_row(cache.heads * keys.rows, 8 * cache.head_dim, [&](int i) {
    const int head = i / keys.rows, token = i % keys.rows, at = head * cache.head_dim;
    const int slot = slot_of(batch.block_table_of(token), batch.positions[token], cache.block_size);
    ctx.kernels.layers.store_kv(cache, slot, head, keys[token] + at, values[token] + at);
  });

  const size_t state_floats = cache.width + kPanel;
  const auto run = [&](const std::vector<AttentionTask>& tasks, auto kernel) {
    ctx.pool.run(tasks.size(), [&](int i, int thread) {
      kernel(args, tasks[i],
             ctx.thread_scratch[thread].floats((2 * kTaskRows + kMaxTileRows + kKvSegment) *
                                               state_floats));
    });
  };
  std::vector<AttentionTask> tasks = make_tasks(args, batch);
  size_t num_states = 0, segments = 0;
  for (const AttentionTask& task : tasks) {
    num_states += task.rows * task.segments;
    segments += task.segments;
  }
  const bool has_enough_tasks =
      ctx.pool.size() == 1 || int(tasks.size()) >= kTasksPerThread * ctx.pool.size();
  if (has_enough_tasks || segments == tasks.size() ||
      num_states * state_floats > kMaxPartialFloats) {
    return run(tasks, ctx.kernels.layers.attend);
  }

  std::vector<AttentionTask> splits;
  float* partials = ctx.shared_scratch.floats(num_states * state_floats);
  for (AttentionTask& task : tasks) {
    task.partials = partials;
    for (int i = 0; i < task.segments; ++i, partials += task.rows * state_floats) {
      AttentionTask& split = splits.emplace_back(task);
      split.first_segment += i;
      split.segments = 1;
      split.partials = partials;
    }
  }
  run(splits, ctx.kernels.layers.attend);
  run(tasks, ctx.kernels.layers.merge);
}

}  // namespace stoker
