// Mixture of experts: routing, the fused expert MLP, and the grouped and batched matmuls that share
// its grouped GEMM. Only the matrices that some row selects are read.
#include <cmath>
#include <numeric>

#include "layers.h"
#include "matmul.h"
#include "scalar.h"

namespace stoker {
namespace {

constexpr int kChunkPairs = 512;  // The most (token, expert) pairs that are computed at once.
constexpr int kSumColumns = 512;  // Columns for each task of the final weighted sum.

// Returns the first index with the largest score among those not yet `taken`, and marks it. This
// holds even if scores are NaN.
int take_argmax(const float* scores, int count, char* taken) {
  int best = std::find(taken, taken + count, 0) - taken;
  for (int i = best + 1; i < count; ++i) best = scores[i] > scores[best] && !taken[i] ? i : best;
  taken[best] = true;
  return best;
}

// Grouped top-k: marks as taken every expert outside the `topk_groups` best groups. A group's score
// is the sum of its two best experts' scores.
void mask_expert_groups(const float* scores, int count, const RoutingConfig& routing, char* taken) {
  const int size = count / routing.num_expert_groups;
  std::vector<float> sums(routing.num_expert_groups);
  for (int group = 0; group < routing.num_expert_groups; ++group) {
    const float* group_scores = scores + group * size;
    for (int i = 0; i < 2; ++i) {
      sums[group] += group_scores[take_argmax(group_scores, size, taken + group * size)];
    }
  }
  std::vector<char> kept(routing.num_expert_groups);
  for (int i = 0; i < routing.topk_groups; ++i) take_argmax(sums.data(), sums.size(), kept.data());
  for (int i = 0; i < count; ++i) taken[i] = !kept[i / size];
}

// The row stride of prepared A that fits all of `matrices`: an odd number of cache lines.
size_t a_stride(const CpuContext& ctx, const std::vector<const PackedMatrix*>& matrices) {
  int words = matrices[0]->inputs;
  for (const PackedMatrix* matrix : matrices) {
    words = std::max(words, ctx.kernels.matmul.a_words(*matrix));
  }
  return (ceil_div(words, kPanel) | 1) * kPanel;
}

// Grouped GEMM: row i of `out` is `input(i)` times `matrices[i]`. Rows with the same matrix must be
// adjacent. `a` is scratch for the prepared rows.
template <class Input>
void grouped_gemm(CpuContext& ctx, const std::vector<const PackedMatrix*>& matrices, Input input,
                  float* a, float* out) {
  const MatmulKernels& kernels = ctx.kernels.matmul;
  const int count = matrices.size(), inputs = matrices[0]->inputs;
  const size_t stride = a_stride(ctx, matrices);
  ctx.for_each_row(count, inputs, [&](int row) {
    if (kernels.a_words(*matrices[row])) {
      kernels.prepare_a(*matrices[row], input(row), a + row * stride);
    } else {
      std::copy_n(input(row), inputs, a + row * stride);
    }
  });
  std::vector<int> starts{0};
  for (int row = 1; row <= count; ++row) {
    const bool full = row - starts.back() == kBlockM;
    if (row == count || full || matrices[row] != matrices[row - 1]) starts.push_back(row);
  }
  const int groups = starts.size() - 1;
  const int n_tasks = count_n_tasks(ctx, *matrices[0], count / groups, groups);
  ctx.pool.run(groups * n_tasks, [&](int task, int) {
    const int first = starts[task / n_tasks], rows = starts[task / n_tasks + 1] - first;
    const MatmulArgs args{a,
                          stride,
                          *matrices[first],
                          nullptr,
                          {out, size_t(matrices[first]->outputs)},
                          ctx.reads_in_order};
    kernels.matmul(args, first, rows, task % n_tasks, n_tasks);
  });
}

// The (token, expert) pairs whose expert is on this rank, sorted by expert. A pair is an index into
// `topk_ids`.
std::vector<int> sort_local_pairs(const int32_t* topk_ids, int count, int first_expert,
                                  int num_experts) {
  std::vector<int> pairs;
  pairs.reserve(count);
  for (int pair = 0; pair < count; ++pair) {
    const int expert = topk_ids[pair];
    if (expert >= first_expert && expert < first_expert + num_experts) pairs.push_back(pair);
  }
  std::stable_sort(pairs.begin(), pairs.end(),
                   [&](int a, int b) { return topk_ids[a] < topk_ids[b]; });
  return pairs;
}

// How many of the remaining sorted pairs to compute at once. A chunk ends at an expert boundary if
// it can, so that the expert's weights are read once.
size_t chunk_size(const int* pairs, size_t remaining, const int32_t* topk_ids) {
  if (remaining <= kChunkPairs) return remaining;
  size_t size = kChunkPairs;
  while (size && topk_ids[pairs[size - 1]] == topk_ids[pairs[kChunkPairs]]) --size;
  return size ? size : kChunkPairs;
}

}  // namespace

void select_experts(CpuContext& ctx, MatrixView logits, const float* bias, RoutingConfig routing,
                    int32_t* topk_ids, MatrixView topk_weights) {
  const int count = logits.width;
  ctx.for_each_row(logits.rows, 16 * count, [&](int row) {
    std::vector<float> scores(count), selection_scores(logits[row], logits[row] + count);
    std::vector<char> taken(count);
    if (routing.use_sigmoid) {
      ctx.kernels.layers.activate(Activation::sigmoid, logits[row], nullptr, count, scores.data());
      for (int i = 0; i < count; ++i) selection_scores[i] = scores[i] + (bias ? bias[i] : 0);
    } else {
      const float max_logit = *std::max_element(selection_scores.begin(), selection_scores.end());
      for (int i = 0; i < count; ++i) scores[i] = std::exp(selection_scores[i] - max_logit);
      const float total = std::accumulate(scores.begin(), scores.end(), 0.0);
      for (float& score : scores) score /= total;
    }
    if (routing.num_expert_groups > 1) {
      mask_expert_groups(selection_scores.data(), count, routing, taken.data());
    }
    float total = 0;
    for (int i = 0; i < routing.top_k; ++i) {
      const int expert = take_argmax(selection_scores.data(), count, taken.data());
      topk_ids[row * routing.top_k + i] = expert;
      const float score = scores[expert];
      topk_weights[row][i] = score;
      total += score;
    }
    const float factor = routing.routed_scaling_factor / (routing.renormalize ? total + 1e-20f : 1);
    for (int i = 0; i < routing.top_k; ++i) topk_weights[row][i] *= factor;
  });
}

// A token's experts are summed in the order of their ids, whatever else is in the batch.
void fused_moe(CpuContext& ctx, MatrixView x, const int32_t* topk_ids, MatrixView topk_weights,
               const MatrixStack* gate_up, const MatrixStack* down, int first_expert,
               MatrixView out) {
  const int top_k = topk_weights.width, width = down->matrices[0].inputs;
  const std::vector<int> pairs =
      sort_local_pairs(topk_ids, x.rows * top_k, first_expert, down->matrices.size());
  ctx.for_each_row(out.rows, out.width, [&](int row) { std::fill_n(out[row], out.width, 0.0f); });

  for (size_t first = 0, rows; first < pairs.size(); first += rows) {
    const int* chunk = &pairs[first];
    rows = chunk_size(chunk, pairs.size() - first, topk_ids);
    std::vector<const PackedMatrix*> ups(rows), downs(rows);
    for (size_t i = 0; i < rows; ++i) {
      ups[i] = &gate_up->matrices[topk_ids[chunk[i]] - first_expert];
      downs[i] = &down->matrices[topk_ids[chunk[i]] - first_expert];
    }
    const size_t stride = std::max(a_stride(ctx, ups), a_stride(ctx, downs));
    float* a = ctx.shared_scratch.floats(rows * (stride + 2 * width + out.width));
    float *gates = a + rows * stride, *results = gates + rows * 2 * width;
    grouped_gemm(ctx, ups, [&](int i) { return x[chunk[i] / top_k]; }, a, gates);
    const auto activated = [&](int i) {
      float* gate = gates + size_t(i) * 2 * width;
      ctx.kernels.layers.activate(Activation::silu, gate, gate + width, width, gate);
      return gate;
    };
    grouped_gemm(ctx, downs, activated, a, results);
    ctx.for_each_row(ceil_div(out.width, kSumColumns), rows * kSumColumns, [&](int part) {
      const int at = part * kSumColumns, count = std::min(kSumColumns, out.width - at);
      for (size_t i = 0; i < rows; ++i) {
        float* sum = out[chunk[i] / top_k] + at;
        const float weight = topk_weights[chunk[i] / top_k][chunk[i] % top_k];
        ctx.kernels.layers.scale(results + i * out.width + at, weight, sum, count, sum);
      }
    });
  }
}

void grouped_linear(CpuContext& ctx, MatrixView x, const int32_t* topk_ids, int top_k,
                    const MatrixStack* experts, int first_expert, MatrixView out) {
  const int inputs = experts->matrices[0].inputs, outputs = experts->matrices[0].outputs;
  const int input_step = x.width == inputs ? 0 : inputs;
  const std::vector<int> pairs =
      sort_local_pairs(topk_ids, x.rows * top_k, first_expert, experts->matrices.size());
  if (int(pairs.size()) < x.rows * top_k) {
    ctx.for_each_row(out.rows, out.width, [&](int row) { std::fill_n(out[row], out.width, 0.0f); });
  }

  for (size_t first = 0, rows; first < pairs.size(); first += rows) {
    const int* chunk = &pairs[first];
    rows = chunk_size(chunk, pairs.size() - first, topk_ids);
    std::vector<const PackedMatrix*> matrices(rows);
    for (size_t i = 0; i < rows; ++i)
      matrices[i] = &experts->matrices[topk_ids[chunk[i]] - first_expert];
    const size_t stride = a_stride(ctx, matrices);
    float *a = ctx.shared_scratch.floats(rows * (stride + outputs)), *results = a + rows * stride;
    const auto input_of = [&](int i) {
      return x[chunk[i] / top_k] + chunk[i] % top_k * input_step;
    };
    grouped_gemm(ctx, matrices, input_of, a, results);
    ctx.for_each_row(rows, outputs, [&](int i) {
      float* result = out[chunk[i] / top_k] + chunk[i] % top_k * outputs;
      std::copy_n(results + size_t(i) * outputs, outputs, result);
    });
  }
}

void bmm(CpuContext& ctx, MatrixView x, const MatrixStack* heads, MatrixView out) {
  const int count = heads->matrices.size(), inputs = x.width / count, outputs = out.width / count;
  for (int first = 0; first < x.rows; first += kBlockM) {
    const int tokens = std::min(kBlockM, x.rows - first), rows = count * tokens;
    std::vector<const PackedMatrix*> matrices(rows);
    for (int i = 0; i < rows; ++i) matrices[i] = &heads->matrices[i / tokens];
    const size_t stride = a_stride(ctx, matrices);
    float *a = ctx.shared_scratch.floats(rows * (stride + outputs)), *results = a + rows * stride;
    const auto head_of = [&](int i) { return x[first + i % tokens] + i / tokens * inputs; };
    grouped_gemm(ctx, matrices, head_of, a, results);
    ctx.for_each_row(rows, outputs, [&](int i) {
      float* head = out[first + i % tokens] + i / tokens * outputs;
      std::copy_n(results + size_t(i) * outputs, outputs, head);
    });
  }
}

}  // namespace stoker
