// Python bindings for packed matrices.
#include "binding.h"
#include "matmul.h"

namespace stoker {
namespace {

size_t matrix_bytes(const PackedMatrix& m) {
  const size_t n_blocks = ceil_div(m.last, kBlockN) - m.first / kBlockN;
  return n_blocks * n_block_bytes(m) + (m.spec.act_order ? 4 * round_up(m.inputs, kPanel) : 0);
}

// Makes one matrix of several segments. Their descriptors are copied to `address`, which must
// outlive the result.
PackedMatrix join_segments(Address address, const std::vector<PackedMatrix>& segments) {
  std::copy(segments.begin(), segments.end(), pointer<PackedMatrix>(address));
  PackedMatrix matrix{pointer<char>(address), Dtype::f32, 0, segments[0].outputs,
                      segments[0].inputs};
  matrix.segments = segments.size();
  return matrix;
}

void bind_loading(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  nb::enum_<Packing>(m, "Packing")
      .value("bytes", Packing::bytes)
      .value("row_words", Packing::row_words)
      .value("column_words", Packing::column_words)
      .value("interleaved_words", Packing::interleaved_words)
      .value("row_pairs", Packing::row_pairs);
  dispatcher.def(
      "pack_weights",
      [](Dispatcher& self, Address source, Dtype type, int first, int count,
         const PackedMatrix& into) {
        pack_weights(self.ctx.kernels, pointer<void>(source), type, first, count, into);
      },
      ReleaseGil());
  dispatcher.def_prop_ro(
      "can_compress", [](Dispatcher& self) { return self.ctx.kernels.matmul.compress != nullptr; });
  dispatcher.def(
      "compress_weights",
      [](Dispatcher& self, PackedMatrix& matrix, Address to) {
        return reinterpret_cast<Address>(compress_weights(self.ctx, matrix, pointer<char>(to)));
      },
      ReleaseGil());
  m.def(
      "pack_qweight",
      [](ViewTuple view, Packing packing, int first, int outputs, const PackedMatrix& into) {
        const auto [address, count, width, stride] = view;
        return pack_qweight({pointer<uint8_t>(address), packing, first, outputs, count, stride},
                            into);
      },
      ReleaseGil());
  m.def(
      "pack_scales",
      [](Address scales, Address zeros, int first, int count, const PackedMatrix& into) {
        pack_scales(pointer<float>(scales), pointer<int8_t>(zeros), first, count, into);
      },
      ReleaseGil());
  m.def(
      "pack_fp4_scales",
      [](Address scales, Address global_scales, int first, int count, const PackedMatrix& into) {
        pack_fp4_scales(pointer<float>(scales), pointer<float>(global_scales), first, count, into);
      },
      ReleaseGil());
  m.def(
      "apply_act_order",
      [](Address perm, const PackedMatrix& matrix) {
        apply_act_order(pointer<int32_t>(perm), matrix);
      },
      ReleaseGil());
}

}  // namespace

void bind_matmul(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  nb::enum_<Fp4>(m, "Fp4")
      .value("none", Fp4::none)
      .value("nvfp4", Fp4::nvfp4)
      .value("mxfp4", Fp4::mxfp4);
  nb::class_<QuantSpec>(m, "QuantSpec")
      .def(nb::init<>())
      .def(nb::init<int, Dtype, bool, bool, bool, bool, bool, Fp4>())
      .def_ro("group_size", &QuantSpec::group_size)
      .def_ro("has_zeros", &QuantSpec::has_zeros)
      .def_ro("act_order", &QuantSpec::act_order)
      .def_ro("fp4", &QuantSpec::fp4);
  nb::class_<PackedMatrix>(m, "PackedMatrix")
      .def("__init__",
           [](PackedMatrix* self, Address data, Dtype type, int bits, int outputs, int inputs,
              const QuantSpec& spec, int first, int last) {
             new (self)
                 PackedMatrix{pointer<char>(data), type, bits, outputs, inputs, spec, first, last};
           })
      .def("segment_of",
           [](const PackedMatrix& matrix, int output) { return segment_of(matrix, output); })
      .def_prop_ro("bytes", matrix_bytes)
      .def_prop_ro("compression_slack", compression_slack)
      .def_ro("bits", &PackedMatrix::bits)
      .def_ro("outputs", &PackedMatrix::outputs)
      .def_ro("inputs", &PackedMatrix::inputs)
      .def_ro("spec", &PackedMatrix::spec)
      .def_ro("last", &PackedMatrix::last);
  m.attr("SEGMENT_DESCRIPTOR_BYTES") = round_up(sizeof(PackedMatrix), 64);
  m.def("join_segments", join_segments);

  bind_loading(m, dispatcher);
  dispatcher.def("embed", [](Dispatcher& self, const PackedMatrix& table, Address input_ids,
                             int vocab_start, ViewTuple out) {
    self.launch(embed, table, pointer<int32_t>(input_ids), vocab_start, matrix_view(out));
  });
  dispatcher.def("linear", [](Dispatcher& self, ViewTuple x, const PackedMatrix& weight,
                              Address bias, Address out) {
    self.launch(linear, matrix_view(x), weight, pointer<float>(bias), pointer<float>(out));
  });
}

}  // namespace stoker
