#include "binding.h"
#include "layers.h"

namespace stoker {
namespace {

using Paging = std::tuple<int, Address, Address, Address, Address>;

Sequences sequences(const Paging& paging) {
  const auto [count, starts, positions, blocks, block_starts] = paging;
  return {count, at<int32_t>(starts), at<int32_t>(positions), at<int32_t>(blocks),
          at<int32_t>(block_starts)};
}

void bind_values(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid);
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, Address data, Dtype type, int block, int heads, int size, bool values) {
             const int width = values ? round_up(size, kPanel) : 0;
             new (self) Cache{at<char>(data), type, block, heads, size, width};
           })
      .def_prop_ro("bytes", [](const Cache& c) {
        return c.heads * ((c.head_dim + c.width) * bytes_of(c.type) + scale_bytes(c.type));
      });
  nb::class_<LatentCache>(m, "LatentCache")
      .def("__init__",
           [](LatentCache* self, Address data, Dtype type, int block, int rank, int rope) {
             const int width = round_up(rank + rope, 2 * kPanel);
             new (self) LatentCache{at<char>(data), type, block, rank, rope, width};
           })
      .def_prop_ro("bytes", [](const LatentCache& c) { return row_bytes(c); });
  nb::class_<StateCache>(m, "StateCache")
      .def("__init__",
           [](StateCache* self, Address data, int keys, int values, int rows, int cols, int taps) {
             new (self) StateCache{at<float>(data), keys, values, rows, cols, taps};
           })
      .def_prop_ro("bytes", [](const StateCache& c) { return 4 * slot_floats(c); });
  nb::class_<Stack>(m, "Stack").def(nb::init<std::vector<Matrix>>());
  nb::class_<Routing>(m, "Routing").def(nb::init<int, bool, bool, int, int, float>());
}

void bind_rowwise(nb::class_<Device>& device) {
  device.def("rms_norm", [](Device& d, View x, Address gain, int width, float eps, View out) {
    d.submit(rms_norm, rows(x), at<float>(gain), width, eps, rows(out));
  });
  device.def("layer_norm", [](Device& d, View x, Address gain, Address bias, float eps, View out) {
    d.submit(layer_norm, rows(x), at<float>(gain), at<float>(bias), eps, rows(out));
  });
  device.def("activate", [](Device& d, Activation kind, View x, View times, View out) {
    d.submit(activate, kind, rows(x), rows(times), rows(out));
  });
  device.def("add", [](Device& d, View a, View b, View out) {
    d.submit(add, rows(a), rows(b), rows(out));
  });
  device.def("scale", [](Device& d, View x, float factor, View out) {
    d.submit(scale, rows(x), factor, rows(out));
  });
  device.def("take", [](Device& d, View x, Address chosen, View out) {
    d.submit(take, rows(x), at<int32_t>(chosen), rows(out));
  });
  device.def("columns", [](Device& d, View x, Address order, View out) {
    d.submit(columns, rows(x), at<int32_t>(order), rows(out));
  });
  device.def("angles", [](Device& d, Address positions, Address speeds, float scale, View out) {
    d.submit(angles, at<int32_t>(positions), at<float>(speeds), scale, rows(out));
  });
  device.def("rotate", [](Device& d, View x, int head_dim, int skip, View angles, bool paired) {
    d.submit(rotate, rows(x), head_dim, skip, rows(angles), paired);
  });
}

void bind_mixers(nb::class_<Device>& device) {
  device.def("attention", [](Device& d, View q, View k, View v, const Cache& cache, Paging paging,
                             Address horizons, int window, float scale, Address out) {
    const Rows queries = rows(q);
    const int group = queries.width / (cache.heads * cache.head_dim);
    const Attention job{queries.data,          queries.stride, at<float>(out), cache,
                        at<int32_t>(horizons), group,          window,         scale};
    d.submit(attention, job, rows(k), rows(v), sequences(paging));
  });
  device.def("choose_keys", [](Device& d, View q, View k, View weights, const Cache& cache,
                               Paging paging, Address out, int count) {
    d.submit(choose_keys, rows(q), rows(k), rows(weights), cache, sequences(paging),
             Chosen{at<int32_t>(out), count});
  });
  device.def("latent_attention",
             [](Device& d, View absorbed, View queries, View latents, View keys, Address chosen,
                int count, const LatentCache& cache, Paging paging, float scale, View out) {
               const LatentInputs in{rows(absorbed), rows(queries), rows(latents), rows(keys)};
               d.submit(latent_attention, in, Chosen{at<int32_t>(chosen), count}, cache,
                        sequences(paging), scale, rows(out));
             });
  device.def("delta_rule", [](Device& d, View inputs, View rates, Address filter, Address speeds,
                              Address bias, const StateCache& cache, int count, Address starts,
                              Address sources, Address targets, View out) {
    const Delta job{rows(inputs),        rows(rates),          at<float>(filter),
                    at<float>(speeds),   at<float>(bias),      count,
                    at<int32_t>(starts), at<int32_t>(sources), at<int32_t>(targets)};
    d.submit(delta_rule, job, cache, rows(out));
  });
}

void bind_stacks(nb::class_<Device>& device) {
  device.def("route", [](Device& d, View logits, Address bias, const Routing& routing,
                         Address chosen, View weights) {
    d.submit(route, rows(logits), at<float>(bias), routing, at<int32_t>(chosen), rows(weights));
  });
  device.def("experts", [](Device& d, View x, Address chosen, View weights, const Stack* gate_up,
                           const Stack* down, int lowest, View out) {
    d.submit(experts, rows(x), at<int32_t>(chosen), rows(weights), gate_up, down, lowest,
             rows(out));
  });
  device.def("by_head", [](Device& d, View x, const Stack* heads, View out) {
    d.submit(by_head, rows(x), heads, rows(out));
  });
}

}  // namespace

void bind_layers(nb::module_& m, nb::class_<Device>& device) {
  bind_values(m);
  bind_rowwise(device);
  bind_mixers(device);
  bind_stacks(device);
}

}  // namespace stoker
