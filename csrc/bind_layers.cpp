// Python bindings for the operations of layers.h.
#include "binding.h"
#include "layers.h"

namespace stoker {
namespace {

// The fields of a PagedBatch.
using PagedBatchTuple = std::tuple<int, Address, Address, Address, Address>;

PagedBatch paged_batch(const PagedBatchTuple& batch) {
  const auto [num_seqs, query_start_loc, positions, blocks, block_table_offsets] = batch;
  return {num_seqs, pointer<int32_t>(query_start_loc), pointer<int32_t>(positions),
          pointer<int32_t>(blocks), pointer<int32_t>(block_table_offsets)};
}

using StateBatchTuple = std::tuple<int, Address, Address, Address>;  // The fields of a StateBatch.

StateBatch state_batch(const StateBatchTuple& batch) {
  const auto [num_seqs, query_start_loc, read_slots, write_slots] = batch;
  return {num_seqs, pointer<int32_t>(query_start_loc), pointer<int32_t>(read_slots),
          pointer<int32_t>(write_slots)};
}

void bind_types(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid)
      .value("gelu_erf", Activation::gelu_erf)
      .value("relu", Activation::relu)
      .value("tanh", Activation::tanh);
  nb::class_<KvCache>(m, "KvCache")
      .def("__init__",
           [](KvCache* self, Address data, Dtype type, int block_size, int heads, int head_dim,
              bool has_values) {
             const int width = has_values ? round_up(head_dim, kPanel) : 0;
             new (self) KvCache{pointer<char>(data), type, block_size, heads, head_dim, width};
           })
      .def_prop_ro("bytes", [](const KvCache& c) {
        return c.heads * ((c.head_dim + c.width) * bytes_of(c.type) + scale_bytes(c.type));
      });
  nb::class_<MlaCache>(m, "MlaCache")
      .def("__init__",
           [](MlaCache* self, Address data, Dtype type, int block_size, int kv_lora_rank,
              int rope_dim) {
             const int width = round_up(kv_lora_rank + rope_dim, 2 * kPanel);
             new (self)
                 MlaCache{pointer<char>(data), type, block_size, kv_lora_rank, rope_dim, width};
           })
      .def_prop_ro("bytes", [](const MlaCache& c) { return row_bytes(c); });
  nb::class_<RecurrentCache>(m, "RecurrentCache")
      .def("__init__",
           [](RecurrentCache* self, Address data, int num_k_heads, int num_v_heads, int head_k_dim,
              int head_v_dim, int conv_kernel_size) {
             new (self) RecurrentCache{pointer<float>(data), num_k_heads, num_v_heads,
                                       head_k_dim,           head_v_dim,  conv_kernel_size};
           })
      .def_prop_ro("bytes", [](const RecurrentCache& c) { return 4 * slot_floats(c); });
  nb::class_<ConvCache>(m, "ConvCache")
      .def("__init__",
           [](ConvCache* self, Address data, int channels, int kernel_size) {
             new (self) ConvCache{pointer<float>(data), channels, kernel_size};
           })
      .def_prop_ro("bytes", [](const ConvCache& c) { return 4 * slot_floats(c); });
  nb::class_<LinearAttentionCache>(m, "LinearAttentionCache")
      .def("__init__",
           [](LinearAttentionCache* self, Address data, int num_k_heads, int num_v_heads,
              int head_k_dim, int head_v_dim) {
             new (self) LinearAttentionCache{pointer<float>(data), num_k_heads, num_v_heads,
                                             head_k_dim, head_v_dim};
           })
      .def_prop_ro("bytes", [](const LinearAttentionCache& c) { return 4 * slot_floats(c); });
  nb::class_<MatrixStack>(m, "MatrixStack").def(nb::init<std::vector<PackedMatrix>>());
  nb::class_<RoutingConfig>(m, "RoutingConfig").def(nb::init<int, bool, bool, int, int, float>());
}

void bind_rowwise(nb::class_<Dispatcher>& dispatcher) {
  dispatcher.def("rms_norm", [](Dispatcher& self, ViewTuple x, Address weight, int width, float eps,
                                ViewTuple out) {
    self.launch(rms_norm, matrix_view(x), pointer<float>(weight), width, eps, matrix_view(out));
  });
  dispatcher.def("layer_norm", [](Dispatcher& self, ViewTuple x, Address weight, Address bias,
                                  float eps, ViewTuple out) {
    self.launch(layer_norm, matrix_view(x), pointer<float>(weight), pointer<float>(bias), eps,
                matrix_view(out));
  });
  dispatcher.def("activate", [](Dispatcher& self, Activation activation, ViewTuple x,
                                ViewTuple multiplier, ViewTuple out) {
    self.launch(activate, activation, matrix_view(x), matrix_view(multiplier), matrix_view(out));
  });
  dispatcher.def("add", [](Dispatcher& self, ViewTuple a, ViewTuple b, ViewTuple out) {
    self.launch(add, matrix_view(a), matrix_view(b), matrix_view(out));
  });
  dispatcher.def("scale", [](Dispatcher& self, ViewTuple x, float factor, ViewTuple out) {
    self.launch(scale, matrix_view(x), factor, matrix_view(out));
  });
  dispatcher.def("index_select", [](Dispatcher& self, ViewTuple x, Address indices, ViewTuple out) {
    self.launch(index_select, matrix_view(x), pointer<int32_t>(indices), matrix_view(out));
  });
  dispatcher.def("permute_columns", [](Dispatcher& self, ViewTuple x, Address perm, ViewTuple out) {
    self.launch(permute_columns, matrix_view(x), pointer<int32_t>(perm), matrix_view(out));
  });
  dispatcher.def("cos_sin", [](Dispatcher& self, Address positions, Address inv_freq, float scale,
                               ViewTuple out) {
    self.launch(cos_sin, pointer<int32_t>(positions), pointer<float>(inv_freq), scale,
                matrix_view(out));
  });
  dispatcher.def("apply_rope", [](Dispatcher& self, ViewTuple x, int head_dim, int rope_offset,
                                  ViewTuple cos_sin, bool interleaved) {
    self.launch(apply_rope, matrix_view(x), head_dim, rope_offset, matrix_view(cos_sin),
                interleaved);
  });
}

void bind_attention(nb::class_<Dispatcher>& dispatcher) {
  dispatcher.def("write_kv", [](Dispatcher& self, ViewTuple k, ViewTuple v, const KvCache& cache,
                                PagedBatchTuple batch) {
    self.launch(write_kv, matrix_view(k), matrix_view(v), cache, paged_batch(batch));
  });
  dispatcher.def("attention",
                 [](Dispatcher& self, ViewTuple q, ViewTuple k, ViewTuple v, const KvCache& cache,
                    PagedBatchTuple batch, Address last_visible, int window, bool is_chunked,
                    float scale, float softcap, Address sinks, Address out) {
                   const MatrixView queries = matrix_view(q);
                   const int queries_per_kv = queries.width / (cache.heads * cache.head_dim);
                   const AttentionArgs args{queries.data,
                                            queries.stride,
                                            pointer<float>(out),
                                            cache,
                                            pointer<int32_t>(last_visible),
                                            queries_per_kv,
                                            window,
                                            is_chunked,
                                            scale,
                                            softcap,
                                            pointer<float>(sinks)};
                   self.launch(attention, args, matrix_view(k), matrix_view(v), paged_batch(batch));
                 });
  dispatcher.def(
      "indexer_topk", [](Dispatcher& self, ViewTuple q, ViewTuple k, ViewTuple weights,
                         const KvCache& cache, PagedBatchTuple batch, Address out, int top_k) {
        self.launch(indexer_topk, matrix_view(q), matrix_view(k), matrix_view(weights), cache,
                    paged_batch(batch), TopkIndices{pointer<int32_t>(out), top_k});
      });
  dispatcher.def(
      "mla_attention", [](Dispatcher& self, ViewTuple q_absorbed, ViewTuple queries, ViewTuple kv_c,
                          ViewTuple k_pe, Address topk_indices, int top_k, const MlaCache& cache,
                          PagedBatchTuple batch, float scale, ViewTuple out) {
        const MlaInputs in{matrix_view(q_absorbed), matrix_view(queries), matrix_view(kv_c),
                           matrix_view(k_pe)};
        self.launch(mla_attention, in, TopkIndices{pointer<int32_t>(topk_indices), top_k}, cache,
                    paged_batch(batch), scale, matrix_view(out));
      });
}

void bind_recurrent(nb::class_<Dispatcher>& dispatcher) {
  dispatcher.def(
      "gated_delta_rule",
      [](Dispatcher& self, ViewTuple mixed_qkv, ViewTuple gates, Address conv_weight, Address decay,
         Address bias, const RecurrentCache& cache, StateBatchTuple batch, ViewTuple out) {
        const GatedDeltaArgs args{matrix_view(mixed_qkv),      matrix_view(gates),
                                  pointer<float>(conv_weight), pointer<float>(decay),
                                  pointer<float>(bias),        state_batch(batch)};
        self.launch(gated_delta_rule, args, cache, matrix_view(out));
      });
  dispatcher.def("causal_conv1d", [](Dispatcher& self, ViewTuple x, Address weight,
                                     const ConvCache& cache, StateBatchTuple batch, ViewTuple out) {
    self.launch(causal_conv1d, matrix_view(x), pointer<float>(weight), cache, state_batch(batch),
                matrix_view(out));
  });
  dispatcher.def(
      "linear_attention",
      [](Dispatcher& self, ViewTuple q, ViewTuple k, ViewTuple v, ViewTuple decay, ViewTuple beta,
         const LinearAttentionCache& cache, StateBatchTuple batch, ViewTuple out) {
        const LinearAttentionInputs in{matrix_view(q), matrix_view(k), matrix_view(v),
                                       matrix_view(decay), matrix_view(beta)};
        self.launch(linear_attention, in, cache, state_batch(batch), matrix_view(out));
      });
}

void bind_moe(nb::class_<Dispatcher>& dispatcher) {
  dispatcher.def("select_experts",
                 [](Dispatcher& self, ViewTuple logits, Address bias, const RoutingConfig& routing,
                    Address topk_ids, ViewTuple weights) {
                   self.launch(select_experts, matrix_view(logits), pointer<float>(bias), routing,
                               pointer<int32_t>(topk_ids), matrix_view(weights));
                 });
  dispatcher.def("fused_moe", [](Dispatcher& self, ViewTuple x, Address topk_ids, ViewTuple weights,
                                 const MatrixStack* gate_up, const MatrixStack* down,
                                 int first_expert, ViewTuple out) {
    self.launch(fused_moe, matrix_view(x), pointer<int32_t>(topk_ids), matrix_view(weights),
                gate_up, down, first_expert, matrix_view(out));
  });
  dispatcher.def("grouped_linear", [](Dispatcher& self, ViewTuple x, Address topk_ids, int top_k,
                                      const MatrixStack* experts, int first_expert, ViewTuple out) {
    self.launch(grouped_linear, matrix_view(x), pointer<int32_t>(topk_ids), top_k, experts,
                first_expert, matrix_view(out));
  });
  dispatcher.def("bmm", [](Dispatcher& self, ViewTuple x, const MatrixStack* heads, ViewTuple out) {
    self.launch(bmm, matrix_view(x), heads, matrix_view(out));
  });
}

}  // namespace

void bind_layers(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  bind_types(m);
  bind_rowwise(dispatcher);
  bind_attention(dispatcher);
  bind_recurrent(dispatcher);
  bind_moe(dispatcher);
}

}  // namespace stoker
