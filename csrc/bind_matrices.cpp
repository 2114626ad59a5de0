#include "binding.h"
#include "matrices.h"

namespace stoker {

void bind_matrices(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Address data, Dtype type, int bits, int outputs, int inputs) {
             new (self) Matrix{at<char>(data), type, bits, outputs, inputs};
           })
      .def_prop_ro("bytes",
                   [](const Matrix& m) { return ceil_div(m.outputs, kGroup) * group_bytes(m); })
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);

  device.def("pack",
             [](Device& d, Address source, Dtype type, int first, int count, const Matrix& into) {
               pack(d.cpu, at<void>(source), type, first, count, into);
             });
  device.def("embed", [](Device& d, const Matrix& table, Address ids, View out) {
    d.submit(embed, table, at<int32_t>(ids), rows(out));
  });
  device.def("linear", [](Device& d, View x, const Matrix& weight, Address bias, Address out) {
    d.submit(linear, rows(x), weight, at<float>(bias), at<float>(out));
  });
}

}  // namespace stoker
