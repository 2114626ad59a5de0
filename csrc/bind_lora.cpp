// Python bindings for LoRA.
#include "binding.h"
#include "lora.h"

namespace stoker {
namespace {

// Owns the tables that a LoraLayer points to. It must outlive the steps that were captured with it.
struct LoraTables {
  LoraTables(Dtype type, int inputs, const std::vector<int32_t>& part_offsets, int num_slots,
             int max_rank)
      : offsets(part_offsets),
        updates(num_slots * (offsets.size() - 1)),
        layer{type,     inputs,         int(offsets.size()) - 1, num_slots,
              max_rank, offsets.data(), updates.data()} {}

  const std::vector<int32_t> offsets;
  std::vector<LoraUpdate> updates;
  const LoraLayer layer;
};

}  // namespace

void bind_lora(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  m.attr("BLOCK_N") = kBlockN;
  m.attr("LORA_INPUTS_MULTIPLE") = kLoraInputsMultiple;
  nb::class_<LoraTables>(m, "LoraTables")
      .def(nb::init<Dtype, int, const std::vector<int32_t>&, int, int>())
      .def("set_update",
           [](LoraTables& self, int slot, int part, Address a, Address b, int rank, float scaling) {
             self.updates.at(slot * self.layer.num_parts + part) = {
                 pointer<char>(a), pointer<char>(b), rank, scaling};
           });
  dispatcher.def("add_lora", [](Dispatcher& self, const LoraTables& tables, Address slots,
                                ViewTuple x, ViewTuple out) {
    self.launch(add_lora, tables.layer, pointer<int32_t>(slots), matrix_view(x), matrix_view(out));
  });
  dispatcher.def("add_lora_embeddings",
                 [](Dispatcher& self, const LoraTables& tables, Address slots, Address input_ids,
                    int vocab_start, ViewTuple out) {
                   self.launch(add_lora_embeddings, tables.layer, pointer<int32_t>(slots),
                               pointer<int32_t>(input_ids), vocab_start, matrix_view(out));
                 });
  dispatcher.def("copy_slot_rows", [](Dispatcher& self, Address slots, int slot, ViewTuple from,
                                      ViewTuple to) {
    self.launch(copy_slot_rows, pointer<int32_t>(slots), slot, matrix_view(from), matrix_view(to));
  });
}

}  // namespace stoker
