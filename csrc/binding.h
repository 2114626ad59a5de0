// The Python binding. Tensors arrive as addresses and sizes that stoker.ops.cpu has checked, so
// the extension does not link torch and one build serves every version of it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "cpu.h"

namespace stoker {

namespace nb = nanobind;

using Address = uintptr_t;
using View = std::tuple<Address, int, int, size_t>;  // Address, rows, width and stride.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Rows rows(const View& view) {
  const auto [address, count, width, stride] = view;
  return {at<float>(address), count, width, stride};
}

// The calls of one step, with their addresses, to be made again without Python.
struct Recording {
  std::vector<std::function<void(Cpu&)>> calls;
};

struct Device {
  Device(const Kernels& kernels, int threads, Address counter)
      : cpu(kernels, threads, at<int64_t>(counter)) {}

  template <class... Parameters, class... Arguments>
  void submit(void (*operation)(Cpu&, Parameters...), Arguments... arguments) {
    const auto call = [=](Cpu& cpu) { operation(cpu, arguments...); };
    if (recording) recording->calls.emplace_back(call);
    call(cpu);
  }

  Cpu cpu;
  Recording* recording = nullptr;
};

void bind_matrices(nb::module_& m, nb::class_<Device>& device);
void bind_layers(nb::module_& m, nb::class_<Device>& device);
void bind_groups(nb::module_& m, nb::class_<Device>& device);
void bind_sampling(nb::module_& m, nb::class_<Device>& device);

}  // namespace stoker
