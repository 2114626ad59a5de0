// The Python binding. Tensors arrive as addresses and sizes that stoker.ops.cpu has checked, so
// the extension does not link torch and one build serves every version of it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "cpu.h"
#include "isa.h"

namespace nb = nanobind;
using namespace stoker;

namespace {

using Address = uintptr_t;
using View = std::tuple<Address, int, int, size_t>;  // Address, rows, width and stride.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Rows rows(const View& view) {
  const auto [address, count, width, stride] = view;
  return {at<float>(address), count, width, stride};
}

const Kernels& kernels_named(const std::string& name) {
  for (const Isa& isa : supported_isas()) {
    if (isa.name == name) return *isa.kernels;
  }
  throw nb::value_error(("this machine cannot run " + name).c_str());
}

// The calls of one step, with their addresses, to be made again without Python.
struct Recording {
  std::vector<std::function<void(Cpu&)>> calls;
};

struct Device {
  Device(const std::string& isa, int threads, Address counter)
      : cpu(kernels_named(isa), threads, at<int64_t>(counter)) {}

  template <class... Parameters, class... Arguments>
  void submit(void (Cpu::*operation)(Parameters...), Arguments... arguments) {
    const auto call = [=](Cpu& cpu) { (cpu.*operation)(arguments...); };
    if (recording) recording->calls.emplace_back(call);
    call(cpu);
  }

  Cpu cpu;
  Recording* recording = nullptr;
};

void bind_values(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::f32)
      .value("bfloat16", Dtype::bf16)
      .value("float16", Dtype::f16)
      .value("fp8", Dtype::e4m3);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Address data, Dtype type, int bits, int outputs, int inputs) {
             new (self) Matrix{at<char>(data), type, bits, outputs, inputs};
           })
      .def_prop_ro("bytes",
                   [](const Matrix& m) { return ceil_div(m.outputs, kGroup) * group_bytes(m); })
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, Address data, Dtype type, int block_size, int heads, int head_dim) {
             new (self) Cache{at<char>(data), type,     block_size,
                              heads,          head_dim, round_up(head_dim, kPanel)};
           })
      .def_ro("heads", &Cache::heads)
      .def_ro("head_dim", &Cache::head_dim);
  using Ids = std::vector<int32_t>;
  nb::class_<Draw>(m, "Draw").def(
      nb::init<float, float, float, int, uint64_t, int, Ids, Ids,
               std::vector<std::pair<int32_t, float>>, float, float, float, Ids, Ids>());
  nb::class_<Ask>(m, "Ask").def(nb::init<int, int, int, Ids>());
  nb::class_<Score>(m, "Score")
      .def_ro("value", &Score::value)
      .def_ro("rank", &Score::rank)
      .def_ro("top_ids", &Score::top_ids)
      .def_ro("top_values", &Score::top_values);
  nb::class_<Recording>(m, "Recording").def(nb::init<>());
}

void bind_step(nb::class_<Device>& device) {
  device.def("embed", [](Device& d, const Matrix& table, Address ids, View out) {
    d.submit(&Cpu::embed, table, at<int32_t>(ids), rows(out));
  });
  device.def("linear", [](Device& d, View x, const Matrix& weight, Address bias, Address out) {
    d.submit(&Cpu::linear, rows(x), weight, at<float>(bias), at<float>(out));
  });
  device.def("rms_norm", [](Device& d, View x, Address gain, int width, float eps, View out) {
    d.submit(&Cpu::rms_norm, rows(x), at<float>(gain), width, eps, rows(out));
  });
  device.def("silu_mul",
             [](Device& d, View x, View out) { d.submit(&Cpu::silu_mul, rows(x), rows(out)); });
  device.def("add", [](Device& d, View a, View b, View out) {
    d.submit(&Cpu::add, rows(a), rows(b), rows(out));
  });
  device.def("take", [](Device& d, View x, Address chosen, View out) {
    d.submit(&Cpu::take, rows(x), at<int32_t>(chosen), rows(out));
  });
  device.def("angles", [](Device& d, Address positions, Address speeds, float scale, View out) {
    d.submit(&Cpu::angles, at<int32_t>(positions), at<float>(speeds), scale, rows(out));
  });
  device.def("rotate", [](Device& d, View x, int head_dim, View angles, bool interleaved) {
    d.submit(&Cpu::rotate, rows(x), head_dim, rows(angles), interleaved);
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
    d.submit(&Cpu::attention, job, rows(k), rows(v), sequences);
  });
}

}  // namespace

NB_MODULE(_kernels, m) {
  nb::set_leak_warnings(false);
  m.attr("PANEL") = kPanel;
  m.def("supported", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });
  bind_values(m);

  nb::class_<Device> device(m, "Device");
  device.def(nb::init<const std::string&, int, Address>());
  bind_step(device);
  device.def("record", [](Device& d, Recording* into) { d.recording = into; }, nb::arg().none());
  device.def(
      "replay",
      [](Device& d, const Recording& recording) {
        for (const auto& call : recording.calls) call(d.cpu);
      },
      Unlocked());
  device.def("pack",
             [](Device& d, Address source, Dtype type, int first, int count, const Matrix& into) {
               d.cpu.pack(at<void>(source), type, first, count, into);
             });
  device.def("sample", [](Device& d, View logits, const std::vector<const Draw*>& draws,
                          bool keep) { return d.cpu.sample(rows(logits), draws, keep); });
  device.def("score", [](Device& d, View logits, const std::vector<Ask>& asks, bool normalise) {
    return d.cpu.score(rows(logits), asks, normalise);
  });
}
