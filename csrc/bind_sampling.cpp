#include "binding.h"
#include "sampling.h"

namespace stoker {

void bind_sampling(nb::module_& m, nb::class_<Device>& device) {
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

  device.def("sample", [](Device& d, View logits, const std::vector<const Draw*>& draws,
                          bool keep) { return sample(d.cpu, rows(logits), draws, keep); });
  device.def("score", [](Device& d, View logits, const std::vector<Ask>& asks, bool normalise) {
    return score(d.cpu, rows(logits), asks, normalise);
  });
}

}  // namespace stoker
