// Python bindings for the operations of encoder.h.
#include "binding.h"
#include "encoder.h"

namespace stoker {
namespace {

// Each has the fields of the struct of that name.
using BatchTuple = std::tuple<int, Address, Address>;
using AttentionTuple = std::tuple<int, int, int, Address, int>;
using LinearTuple = std::pair<PackedMatrix, Address>;
using NormTuple = std::tuple<Address, Address, float>;

BlockedView blocked(const ViewTuple& view) {
  const MatrixView matrix = matrix_view(view);
  return {matrix.data, matrix.stride};
}

EncoderBatch encoder_batch(const BatchTuple& batch) {
  const auto [num_seqs, query_start_loc, positions] = batch;
  return {num_seqs, pointer<int32_t>(query_start_loc), pointer<int32_t>(positions)};
}

EncoderAttentionSpec attention_spec(const AttentionTuple& spec) {
  const auto [num_heads, head_dim, window, relative_bias, reach] = spec;
  return {num_heads, head_dim, window, pointer<float>(relative_bias), reach};
}

LinearWeights linear_weights(const LinearTuple& linear) {
  return {linear.first, pointer<float>(linear.second)};
}

NormWeights norm_weights(const NormTuple& norm) {
  const auto [weight, bias, eps] = norm;
  return {pointer<float>(weight), pointer<float>(bias), eps};
}

}  // namespace

void bind_encoder(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  nb::enum_<Reduction>(m, "Reduction")
      .value("mean", Reduction::mean)
      .value("max", Reduction::max)
      .value("weighted_mean", Reduction::weighted_mean);
  nb::class_<Encoder>(m, "Encoder")
      .def(nb::init<>())
      .def("add_layer", [](Encoder& self, AttentionTuple attention, LinearTuple qkv,
                           LinearTuple output, LinearTuple up, LinearTuple down,
                           NormTuple attention_norm, NormTuple mlp_norm, Activation activation,
                           bool is_pre_norm, bool is_gated, ViewTuple cos_sin) {
        self.layers.push_back({attention_spec(attention), linear_weights(qkv),
                               linear_weights(output), linear_weights(up), linear_weights(down),
                               norm_weights(attention_norm), norm_weights(mlp_norm), activation,
                               is_pre_norm, is_gated, matrix_view(cos_sin)});
      });
  dispatcher.def(
      "encoder_attention",
      [](Dispatcher& self, ViewTuple q, ViewTuple k, ViewTuple v, AttentionTuple spec,
         BatchTuple batch, ViewTuple out) {
        self.launch(encoder_attention, blocked(q), blocked(k), blocked(v), attention_spec(spec),
                    encoder_batch(batch), matrix_view(out));
      },
      ReleaseGil());
  dispatcher.def(
      "encoder_forward",
      [](Dispatcher& self, const Encoder& encoder, BatchTuple batch, ViewTuple x, ViewTuple qkv,
         ViewTuple attended) {
        self.launch(encoder_forward, &encoder, encoder_batch(batch), matrix_view(x),
                    matrix_view(qkv), matrix_view(attended));
      },
      ReleaseGil());
  dispatcher.def("reduce_rows", [](Dispatcher& self, Reduction reduction, ViewTuple x,
                                   Address starts, Address stops, ViewTuple out) {
    self.launch(reduce_rows, reduction, matrix_view(x), pointer<int32_t>(starts),
                pointer<int32_t>(stops), matrix_view(out));
  });
}

}  // namespace stoker
