// Paged attention: writes the new keys and values, and splits the work into tasks. No way of
// splitting changes a bit of the result.
#include <climits>
#include <numeric>

#include "layers.h"

namespace stoker {
namespace {

// With fewer tasks than this for each thread, each KV segment becomes a task too (split-KV).
constexpr int kTasksPerThread = 4;
constexpr size_t kMaxPartialFloats = 8 << 20;

// The blocks that a sequence may attend to together with others: those of the whole KV segments
// before its new tokens. One that fills tasks by itself, or has left its start behind, has none.
struct Prefix {
  const int32_t *first, *last;

  Prefix(const AttentionArgs& args, const PagedBatch& batch, int sequence) {
    const int token = batch.query_start_loc[sequence];
    const int tokens = batch.query_start_loc[sequence + 1] - token;
    const int position = tokens ? batch.positions[token] : 0;
    const bool may_share = tokens * args.queries_per_kv < kAttentionTaskRows &&
                           window_start(args, position + tokens) == 0;
    first = batch.blocks + batch.block_table_offsets[sequence];
    last = first + (may_share ? position / kKvSegment * kKvSegment / args.cache.block_size : 0);
  }

  bool operator<(const Prefix& other) const {
    return std::lexicographical_compare(first, last, other.first, other.last);
  }
  int shared_blocks(const Prefix& other) const {
    return std::mismatch(first, last, other.first, other.last).first - first;
  }
};

// Lists the batch's tokens so that sequences with a common prefix are adjacent, and can share the
// tiles of its segments (cascade attention).
std::vector<QueryToken> list_tokens(const AttentionArgs& args, const PagedBatch& batch) {
  std::vector<Prefix> prefixes;
  for (int s = 0; s < batch.num_seqs; ++s) prefixes.emplace_back(args, batch, s);
  std::vector<int> order(batch.num_seqs);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return prefixes[a] < prefixes[b]; });
  std::vector<QueryToken> tokens;
  const Prefix* previous = nullptr;
  for (const int s : order) {
    const int blocks = previous ? previous->shared_blocks(prefixes[s]) : 0;
    int shared_segments = blocks * args.cache.block_size / kKvSegment;
    for (int i = batch.query_start_loc[s]; i < batch.query_start_loc[s + 1]; ++i) {
      tokens.push_back({prefixes[s].first, i, batch.positions[i], shared_segments});
      shared_segments = INT_MAX;
      previous = &prefixes[s];
    }
  }
  return tokens;
}

// Divides each run of tokens that share any segment evenly into tasks, for each KV head.
std::vector<AttentionTask> make_tasks(const AttentionArgs& args,
                                      const std::vector<QueryToken>& tokens) {
  std::vector<AttentionTask> tasks;
  for (size_t start = 0, stop; start < tokens.size(); start = stop) {
    for (stop = start + 1; stop < tokens.size() && tokens[stop].shared_segments;) ++stop;
    const QueryToken* run = &tokens[start];
    const int rows = (stop - start) * args.queries_per_kv;
    const int task_rows =
        round_up(ceil_div(rows, ceil_div(rows, kAttentionTaskRows)), kMaxTileRows);
    for (int row = 0; row < rows; row += task_rows) {
      const int end = std::min(rows, row + task_rows), token = row / args.queries_per_kv;
      const int first = window_start(args, run[token].position) / kKvSegment;
      int last = 0;
      for (int i = token; i * args.queries_per_kv < end; ++i) {
        last = std::max(last, args.last_visible[run[i].index] / kKvSegment);
      }
      tasks.push_back({run, 0, row, end - row, first, last + 1 - first, nullptr});
    }
  }
  const size_t per_head = tasks.size();
  tasks.resize(per_head * args.cache.heads);
  for (size_t i = per_head; i < tasks.size(); ++i) {
    tasks[i] = tasks[i % per_head];
    tasks[i].head = i / per_head;
  }
  return tasks;
}

}  // namespace

void write_kv(CpuContext& ctx, MatrixView keys, MatrixView values, const KvCache& cache,
              const PagedBatch& batch) {
  ctx.for_each_row(cache.heads * keys.rows, 8 * cache.head_dim, [&](int i) {
    const int head = i / keys.rows, token = i % keys.rows, at = head * cache.head_dim;
    const int slot = slot_of(batch.block_table_of(token), batch.positions[token], cache.block_size);
    ctx.kernels.layers.store_kv(cache, slot, head, keys[token] + at, values[token] + at);
  });
}

void attention(CpuContext& ctx, const AttentionArgs& args, MatrixView keys, MatrixView values,
               const PagedBatch& batch) {
  const KvCache& cache = args.cache;
  // Keys and values are written first and read only from the cache, so that a chunk's own keys are
  // rounded exactly like earlier ones.
  write_kv(ctx, keys, values, cache, batch);

  const size_t state_floats = cache.width + kPanel;
  const auto scratch = [&](int thread) {
    const int states = 2 * kAttentionTaskRows + kMaxTileRows + kKvSegment;
    return ctx.thread_scratch[thread].floats(states * state_floats);
  };
  const auto attend = [&](const std::vector<AttentionTask>& tasks) {
    ctx.pool.run(tasks.size(), [&](int i, int thread) {
      ctx.kernels.layers.attend(args, tasks[i], tasks[(i + 1) % tasks.size()], scratch(thread));
    });
  };
  const std::vector<QueryToken> tokens = list_tokens(args, batch);
  std::vector<AttentionTask> tasks = make_tasks(args, tokens);
  size_t num_states = 0, segments = 0;
  for (const AttentionTask& task : tasks) {
    num_states += task.rows * task.segments;
    segments += task.segments;
  }
  const bool has_enough_tasks =
      ctx.pool.size() == 1 || int(tasks.size()) >= kTasksPerThread * ctx.pool.size();
  if (has_enough_tasks || segments == tasks.size() ||
      num_states * state_floats > kMaxPartialFloats) {
    return attend(tasks);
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
  attend(splits);
  ctx.pool.run(tasks.size(), [&](int i, int thread) {
    ctx.kernels.layers.merge(args, tasks[i], scratch(thread));
  });
}

}  // namespace stoker
