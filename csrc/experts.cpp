// Routing, and products in which each row has a matrix of its own. Only those matrices are read.
#include <cmath>
#include <numeric>

#include "layers.h"
#include "scalar.h"

namespace stoker {
namespace {

constexpr int kWaveRows = 512;  // Pairs of a token and an expert that are in flight at once.
constexpr int kSumColumns = 512;

// The first of the largest. It is never one that is `taken`, even among NaNs.
int take_best(const float* scores, int count, char* taken) {
  int best = std::find(taken, taken + count, 0) - taken;
  for (int i = best + 1; i < count; ++i) best = scores[i] > scores[best] && !taken[i] ? i : best;
  taken[best] = true;
  return best;
}

// Marks the experts outside the groups with the best two scores.
void close_groups(const float* scores, int count, const Routing& routing, char* taken) {
  const int size = count / routing.groups;
  std::vector<float> sums(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    const float* own = scores + group * size;
    for (int i = 0; i < 2; ++i) sums[group] += own[take_best(own, size, taken + group * size)];
  }
  std::vector<char> kept(routing.groups);
  for (int i = 0; i < routing.kept_groups; ++i) take_best(sums.data(), sums.size(), kept.data());
  for (int i = 0; i < count; ++i) taken[i] = !kept[i / size];
}

size_t left_stride(const Cpu& cpu, const std::vector<const Matrix*>& matrices) {
  int words = matrices[0]->inputs;
  for (const Matrix* matrix : matrices) {
    words = std::max(words, cpu.kernels.matrices.left_words(*matrix));
  }
  return (ceil_div(words, kPanel) | 1) * kPanel;
}

// Row i of `out` is `input(i)` times `matrices[i]`. Rows with the same matrix are adjacent.
template <class Input>
void multiply_each(Cpu& cpu, const std::vector<const Matrix*>& matrices, Input input, float* left,
                   float* out) {
  const MatrixKernels& kernels = cpu.kernels.matrices;
  const int count = matrices.size(), inputs = matrices[0]->inputs;
  const size_t stride = left_stride(cpu, matrices);
  cpu.each_row(count, inputs, [&](int row) {
    if (kernels.left_words(*matrices[row])) {
      kernels.prepare_left(*matrices[row], input(row), left + row * stride);
    } else {
      std::copy_n(input(row), inputs, left + row * stride);
    }
  });
  std::vector<int> starts{0};
  for (int row = 1; row <= count; ++row) {
    const bool full = row - starts.back() == kMatmulRows;
    if (row == count || full || matrices[row] != matrices[row - 1]) starts.push_back(row);
  }
  const int groups = ceil_div(matrices[0]->outputs, kGroup);
  cpu.pool.run((starts.size() - 1) * groups, [&](int task, int) {
    const int first = starts[task / groups], rows = starts[task / groups + 1] - first;
    kernels.matmul({left, stride, *matrices[first], nullptr, out}, first, rows, task % groups);
  });
}

}  // namespace

void route(Cpu& cpu, Rows logits, const float* bias, Routing routing, int32_t* chosen,
           Rows weights) {
  const int count = logits.width;
  cpu.each_row(logits.count, 16 * count, [&](int row) {
    std::vector<float> scores(count), ranks(logits[row], logits[row] + count);
    std::vector<char> taken(count);
    if (routing.sigmoid) {
      cpu.kernels.layers.activate(Activation::sigmoid, logits[row], nullptr, count, scores.data());
      for (int i = 0; i < count; ++i) ranks[i] = scores[i] + (bias ? bias[i] : 0);
    } else {
      const float top = *std::max_element(ranks.begin(), ranks.end());
      for (int i = 0; i < count; ++i) scores[i] = std::exp(ranks[i] - top);
      const float total = std::accumulate(scores.begin(), scores.end(), 0.0);
      for (float& score : scores) score /= total;
    }
    if (routing.groups > 1) close_groups(ranks.data(), count, routing, taken.data());
    float total = 0;
    for (int i = 0; i < routing.chosen; ++i) {
      const int expert = take_best(ranks.data(), count, taken.data());
      chosen[row * routing.chosen + i] = expert;
      total += weights[row][i] = scores[expert];
    }
    const float factor = routing.scale / (routing.normalise ? total + 1e-20f : 1);
    for (int i = 0; i < routing.chosen; ++i) weights[row][i] *= factor;
  });
}

// A token's experts are added in the order of their numbers, whatever else is in the step.
void experts(Cpu& cpu, Rows x, const int32_t* chosen, Rows weights, const Stack* gate_up,
             const Stack* down, int lowest, Rows out) {
  const int each = weights.width, width = down->matrices[0].inputs;
  std::vector<int> pairs(x.count * each);
  std::iota(pairs.begin(), pairs.end(), 0);
  const auto elsewhere = [&](int pair) {
    return size_t(chosen[pair] - lowest) >= down->matrices.size();
  };
  pairs.erase(std::remove_if(pairs.begin(), pairs.end(), elsewhere), pairs.end());
  std::stable_sort(pairs.begin(), pairs.end(), [&](int a, int b) { return chosen[a] < chosen[b]; });
  cpu.each_row(out.count, out.width, [&](int row) { std::fill_n(out[row], out.width, 0.0f); });

  for (size_t first = 0, rows; first < pairs.size(); first += rows) {
    const int* wave = &pairs[first];
    // A wave ends with an expert where it can, so that the expert's weights are read once.
    const size_t most = rows = std::min<size_t>(kWaveRows, pairs.size() - first);
    while (first + most < pairs.size() && rows && chosen[wave[rows - 1]] == chosen[wave[most]])
      --rows;
    rows = rows ? rows : most;
    std::vector<const Matrix*> ups(rows), downs(rows);
    for (size_t i = 0; i < rows; ++i) {
      ups[i] = &gate_up->matrices[chosen[wave[i]] - lowest];
      downs[i] = &down->matrices[chosen[wave[i]] - lowest];
    }
    const size_t stride = std::max(left_stride(cpu, ups), left_stride(cpu, downs));
    float* left = cpu.shared.floats(rows * (stride + 2 * width + out.width));
    float *gates = left + rows * stride, *results = gates + rows * 2 * width;
    multiply_each(cpu, ups, [&](int i) { return x[wave[i] / each]; }, left, gates);
    const auto activated = [&](int i) {
      float* gate = gates + size_t(i) * 2 * width;
      cpu.kernels.layers.activate(Activation::silu, gate, gate + width, width, gate);
      return gate;
    };
    multiply_each(cpu, downs, activated, left, results);
    cpu.each_row(ceil_div(out.width, kSumColumns), rows * kSumColumns, [&](int part) {
      const int at = part * kSumColumns, count = std::min(kSumColumns, out.width - at);
      for (size_t i = 0; i < rows; ++i) {
        float* sum = out[wave[i] / each] + at;
        const float weight = weights[wave[i] / each][wave[i] % each];
        cpu.kernels.layers.scale(results + i * out.width + at, weight, sum, count, sum);
      }
    });
  }
}

void by_head(Cpu& cpu, Rows x, const Stack* heads, Rows out) {
  const int count = heads->matrices.size(), inputs = x.width / count, outputs = out.width / count;
  for (int first = 0; first < x.count; first += kMatmulRows) {
    const int tokens = std::min(kMatmulRows, x.count - first), rows = count * tokens;
    std::vector<const Matrix*> matrices(rows);
    for (int i = 0; i < rows; ++i) matrices[i] = &heads->matrices[i / tokens];
    const size_t stride = left_stride(cpu, matrices);
    float *left = cpu.shared.floats(rows * (stride + outputs)), *results = left + rows * stride;
    const auto head_of = [&](int i) { return x[first + i % tokens] + i / tokens * inputs; };
    multiply_each(cpu, matrices, head_of, left, results);
    cpu.each_row(rows, outputs, [&](int i) {
      float* head = out[first + i % tokens] + i / tokens * outputs;
      std::copy_n(results + size_t(i) * outputs, outputs, head);
    });
  }
}

}  // namespace stoker
