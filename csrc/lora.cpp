#include "lora.h"

#include "scalar.h"

namespace stoker {
namespace {

// The outputs of one task, so that several threads can share even a single row's update.
constexpr int kTaskOutputs = 16 * kBlockN;

// One projection's update of one tile of rows.
struct TileUpdate {
  const LoraTile* tile;
  const LoraUpdate* update;
  int first_output, outputs;
  float* low_rank;
};

// Sorts the rows that have a slot into tiles. Those of a slot are adjacent, to share its weights.
std::vector<LoraTile> make_tiles(const int32_t* slots, int rows, int num_slots) {
  std::vector<LoraTile> tiles;
  std::vector<int> open_tiles(num_slots, -1);
  for (int row = 0; row < rows; ++row) {
    if (slots[row] < 0) continue;
    int& open = open_tiles[slots[row]];
    if (open < 0 || tiles[open].count == kMaxTileRows) {
      open = tiles.size();
      tiles.push_back({slots[row], 0, {}});
    }
    tiles[open].rows[tiles[open].count++] = row;
  }
  std::sort(tiles.begin(), tiles.end(), [](const LoraTile& a, const LoraTile& b) {
    return a.slot != b.slot ? a.slot < b.slot : a.rows[0] < b.rows[0];
  });
  return tiles;
}

// Runs `shrink(work, thread)` for each update of each tile, and then expands the results to `out`.
template <class Shrink>
void shrink_and_expand(CpuContext& ctx, const LoraLayer& layer, const int32_t* slots,
                       MatrixView out, Shrink shrink) {
  const std::vector<LoraTile> tiles = make_tiles(slots, out.rows, layer.num_slots);
  const size_t tile_floats = kMaxTileRows * layer.max_rank;
  float* low_rank = ctx.shared_scratch.floats(tiles.size() * layer.num_parts * tile_floats);
  std::vector<TileUpdate> work;
  std::vector<std::pair<int, int>> expansions;  // An index into `work`, and a first output.
  for (const LoraTile& tile : tiles) {
    for (int part = 0; part < layer.num_parts; ++part) {
      const LoraUpdate& update = layer.updates[tile.slot * layer.num_parts + part];
      if (!update.rank) continue;
      const int first = layer.part_offsets[part], outputs = layer.part_offsets[part + 1] - first;
      for (int at = 0; at < outputs; at += kTaskOutputs) expansions.emplace_back(work.size(), at);
      work.push_back({&tile, &update, first, outputs, low_rank + work.size() * tile_floats});
    }
  }
  ctx.pool.run(work.size(), [&](int task, int thread) { shrink(work[task], thread); });
  ctx.pool.run(expansions.size(), [&](int task, int thread) {
    const auto [index, first] = expansions[task];
    const TileUpdate& each = work[index];
    ctx.kernels.lora.expand(layer.type, *each.update, *each.tile, each.low_rank, first,
                            std::min(each.outputs, first + kTaskOutputs),
                            out.data + each.first_output, out.stride,
                            ctx.thread_scratch[thread].floats(tile_floats));
  });
}

// Writes `scaling` times one input's weights in A.
template <Dtype D>
void read_input(const LoraUpdate& update, int inputs, int input, float* to) {
  constexpr int interleave = k_interleave(D);
  const size_t panel_values = size_t(round_up(inputs, kLoraInputsMultiple)) * kPanel;
  const auto* first = reinterpret_cast<const typename Scalar<D>::Stored*>(update.a) +
                      size_t(input / interleave) * kPanel * interleave + input % interleave;
  for (int i = 0; i < update.rank; ++i) {
    const auto weight = first[i / kPanel * panel_values + i % kPanel * interleave];
    to[i] = Scalar<D>::to_float(weight) * update.scaling;
  }
}

}  // namespace

void add_lora(CpuContext& ctx, const LoraLayer& layer, const int32_t* slots, MatrixView x,
              MatrixView out) {
  const size_t scratch_floats = size_t(kMaxTileRows) * round_up(x.width, kLoraInputsMultiple);
  shrink_and_expand(ctx, layer, slots, out, [&](const TileUpdate& each, int thread) {
    ctx.kernels.lora.shrink(layer.type, *each.update, *each.tile, x.data, x.stride, x.width,
                            each.low_rank, ctx.thread_scratch[thread].floats(scratch_floats));
  });
}

void add_lora_embeddings(CpuContext& ctx, const LoraLayer& layer, const int32_t* slots,
                         const int32_t* input_ids, int vocab_start, MatrixView out) {
  shrink_and_expand(ctx, layer, slots, out, [&](const TileUpdate& each, int) {
    const int rank = each.update->rank;
    for (int row = 0; row < each.tile->count; ++row) {
      const int id = input_ids[each.tile->rows[row]] - vocab_start;
      float* to = each.low_rank + row * rank;
      if (id < 0 || id >= layer.inputs) {
        std::fill_n(to, rank, 0.0f);
        continue;
      }
      dispatch_dtype(layer.type, [&](auto type) {
        read_input<decltype(type)::value>(*each.update, layer.inputs, id, to);
      });
    }
  });
}

void copy_slot_rows(CpuContext& ctx, const int32_t* slots, int slot, MatrixView from,
                    MatrixView to) {
  ctx.for_each_row(to.rows, to.width, [&](int row) {
    if (slots[row] == slot) std::copy_n(from[row], to.width, to[row]);
  });
}

}  // namespace stoker
