// The entry point of the stoker.ops._kernels extension.
#include <cmath>

#include "binding.h"
#include "isa.h"

using namespace stoker;

namespace {

// Raise this when a change to the kernels, or to ops/cpu, changes a bit of the KV cache or its
// place in a block. It is compiled in, so that it always describes the kernels that run.
constexpr int kNumericsVersion = 1;

#ifdef STOKER_EMULATE
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Sample results of the libm functions that a forward pass calls. C libraries round them
// differently, so a digest of these samples is part of the back end's identity.
nb::bytes libm_samples() {
  std::vector<float> results;
  for (int i = 1; i <= 4096; ++i) {
    const float x = i / 256.f, angle = i * i / 128.f;
    results.insert(results.end(),
                   {std::exp(x - 8), std::log1p(x), std::cos(angle), std::sin(angle)});
  }
  return nb::bytes(reinterpret_cast<const char*>(results.data()), results.size() * sizeof(float));
}

const Kernels& kernels_named(const std::string& name) {
  for (const Isa& isa : supported_isas()) {
    if (isa.name == name) return *isa.kernels;
  }
  throw nb::value_error(("this machine cannot run " + name).c_str());
}

}  // namespace

NB_MODULE(_kernels, m) {
  nb::set_leak_warnings(false);
  m.attr("PANEL") = kPanel;
  m.attr("NUMERICS_VERSION") = kNumericsVersion;
  m.attr("EMULATED") = kEmulated;
  m.def("libm_samples", libm_samples);
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::f32)
      .value("bfloat16", Dtype::bf16)
      .value("float16", Dtype::f16)
      .value("fp8", Dtype::e4m3);
  nb::class_<Graph>(m, "Graph").def(nb::init<>());

  nb::class_<Dispatcher> dispatcher(m, "Dispatcher");
  dispatcher.def("__init__", [](Dispatcher* self, const std::string& isa, int threads,
                                Address heartbeat_counter) {
    new (self) Dispatcher(kernels_named(isa), threads, heartbeat_counter);
  });
  dispatcher.def(
      "capture", [](Dispatcher& self, Graph* into) { self.graph = into; }, nb::arg().none());
  dispatcher.def(
      "replay",
      [](Dispatcher& self, const Graph& graph) {
        for (const auto& call : graph.calls) call(self.ctx);
      },
      ReleaseGil());
  bind_matmul(m, dispatcher);
  bind_layers(m, dispatcher);
  bind_lora(m, dispatcher);
  bind_encoder(m, dispatcher);
  bind_program(m, dispatcher);
  bind_communicator(m, dispatcher);
  bind_sampling(m, dispatcher);
}
