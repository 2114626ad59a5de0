#include "binding.h"
#include "layers.h"

namespace stoker {

void bind_layers(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, Address data, Dtype type, int block_size, int heads, int head_dim) {
             new (self) Cache{at<char>(data), type,     block_size,
                              heads,          head_dim, round_up(head_dim, kPanel)};
           })
      .def_ro("heads", &Cache::heads)
      .def_ro("head_dim", &Cache::head_dim);

  device.def("rms_norm", [](Device& d, View x, Address gain, int width, float eps, View out) {
    d.submit(rms_norm, rows(x), at<float>(gain), width, eps, rows(out));
  });
  device.def("silu_mul",
             [](Device& d, View x, View out) { d.submit(silu_mul, rows(x), rows(out)); });
  device.def("add", [](Device& d, View a, View b, View out) {
    d.submit(add, rows(a), rows(b), rows(out));
  });
  device.def("take", [](Device& d, View x, Address chosen, View out) {
    d.submit(take, rows(x), at<int32_t>(chosen), rows(out));
  });
  device.def("angles", [](Device& d, Address positions, Address speeds, float scale, View out) {
    d.submit(angles, at<int32_t>(positions), at<float>(speeds), scale, rows(out));
  });
  device.def("rotate", [](Device& d, View x, int head_dim, View angles, bool interleaved) {
    d.submit(rotate, rows(x), head_dim, rows(angles), interleaved);
  });
  device.def("attention", [](Device& d, View q, View k, View v, const Cache& cache, int window,
                             float scale, int count, Address starts, Address positions,
                             Address slots, Address blocks, Address block_starts, Address out) {
    const Rows queries = rows(q);
    const int group = queries.width / (cache.heads * cache.head_dim);
    const Attention job{queries.data, queries.stride, at<float>(out), cache, group, window, scale};
    const Sequences sequences{count,
                              at<int32_t>(starts),
                              at<int32_t>(positions),
                              at<int32_t>(slots),
                              at<int32_t>(blocks),
                              at<int32_t>(block_starts)};
    d.submit(attention, job, rows(k), rows(v), sequences);
  });
}

}  // namespace stoker
