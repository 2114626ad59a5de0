#include "binding.h"
#include "matrices.h"

namespace stoker {
namespace {

size_t matrix_bytes(const Matrix& m) {
  const size_t groups = ceil_div(m.last, kGroup) - m.first / kGroup;
  return groups * group_bytes(m) + (m.coding.ordered ? 4 * round_up(m.inputs, kPanel) : 0);
}

// The pieces are listed at `address`, which must outlive the result.
Matrix join(Address address, const std::vector<Matrix>& pieces) {
  std::copy(pieces.begin(), pieces.end(), at<Matrix>(address));
  Matrix whole{at<char>(address), Dtype::f32, 0, pieces[0].outputs, pieces[0].inputs};
  whole.pieces = pieces.size();
  return whole;
}

void bind_filling(nb::module_& m, nb::class_<Device>& device) {
  nb::enum_<Packing>(m, "Packing")
      .value("bytes", Packing::bytes)
      .value("row_words", Packing::row_words)
      .value("column_words", Packing::column_words)
      .value("interleaved_words", Packing::interleaved_words)
      .value("row_pairs", Packing::row_pairs);
  device.def(
      "pack",
      [](Device& d, Address source, Dtype type, int first, int count, const Matrix& into) {
        pack(d.cpu.kernels, at<void>(source), type, first, count, into);
      },
      Unlocked());
  m.def(
      "pack_levels",
      [](View rows, Packing packing, int first, int outputs, const Matrix& into) {
        const auto [address, count, width, stride] = rows;
        return pack_levels({at<uint8_t>(address), packing, first, outputs, count, stride}, into);
      },
      Unlocked());
  m.def(
      "pack_scales",
      [](Address scales, Address zeros, int first, int count, const Matrix& into) {
        pack_scales(at<float>(scales), at<int8_t>(zeros), first, count, into);
      },
      Unlocked());
  m.def(
      "reorder", [](Address order, const Matrix& matrix) { reorder(at<int32_t>(order), matrix); },
      Unlocked());
}

}  // namespace

void bind_matrices(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<Coding>(m, "Coding")
      .def(nb::init<>())
      .def(nb::init<int, Dtype, bool, bool, bool, bool, bool>())
      .def_ro("span", &Coding::span)
      .def_ro("zeros", &Coding::zeros)
      .def_ro("ordered", &Coding::ordered);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Address data, Dtype type, int bits, int outputs, int inputs,
              const Coding& coding, int first, int last) {
             new (self) Matrix{at<char>(data), type, bits, outputs, inputs, coding, first, last};
           })
      .def("holder", [](const Matrix& whole, int output) { return holder_of(whole, output); })
      .def_prop_ro("bytes", matrix_bytes)
      .def_ro("bits", &Matrix::bits)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("coding", &Matrix::coding)
      .def_ro("last", &Matrix::last);
  m.attr("PIECE_BYTES") = round_up(sizeof(Matrix), 64);
  m.def("join", join);

  bind_filling(m, device);
  device.def("embed", [](Device& d, const Matrix& table, Address ids, int lowest, View out) {
    d.submit(embed, table, at<int32_t>(ids), lowest, rows(out));
  });
  device.def("linear", [](Device& d, View x, const Matrix& weight, Address bias, Address out) {
    d.submit(linear, rows(x), weight, at<float>(bias), at<float>(out));
  });
}

}  // namespace stoker
