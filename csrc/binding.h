// Helpers for the Python bindings. Tensors arrive as addresses and sizes that stoker.ops.cpu has
// checked, so the extension does not link torch and one build serves every torch version.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "cpu_context.h"

namespace stoker {

namespace nb = nanobind;

using Address = uintptr_t;
using ViewTuple = std::tuple<Address, int, int, size_t>;  // Address, rows, width and stride.
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline MatrixView matrix_view(const ViewTuple& view) {
  const auto [address, rows, width, stride] = view;
  return {pointer<float>(address), rows, width, stride};
}

// The CPU's counterpart of a CUDA graph: one step's calls with their buffer addresses, which can be
// replayed without Python.
struct Graph {
  std::vector<std::function<void(CpuContext&)>> calls;
};

// Runs operations on a CpuContext. During a capture, it also appends them to a graph.
struct Dispatcher {
  Dispatcher(const Kernels& kernels, int threads, Address heartbeat_counter)
      : ctx(kernels, threads, pointer<int64_t>(heartbeat_counter)) {}

  template <class... Parameters, class... Arguments>
  void launch(void (*operation)(CpuContext&, Parameters...), Arguments... arguments) {
    const auto call = [=](CpuContext& ctx) { operation(ctx, arguments...); };
    if (graph) graph->calls.emplace_back(call);
    call(ctx);
  }

  CpuContext ctx;
  Graph* graph = nullptr;  // Set during a capture.
};

void bind_matmul(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_layers(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_lora(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_encoder(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_program(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_communicator(nb::module_& m, nb::class_<Dispatcher>& dispatcher);
void bind_sampling(nb::module_& m, nb::class_<Dispatcher>& dispatcher);

}  // namespace stoker
