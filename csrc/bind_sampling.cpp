#include "binding.h"
#include "sampling.h"

namespace stoker {

void bind_sampling(nb::module_& m, nb::class_<Device>& device) {
  using Ids = std::vector<int32_t>;
  using Bias = std::vector<std::pair<int32_t, float>>;
  nb::class_<Draw>(m, "Draw").def(
      "__init__",
      [](Draw* draw, float temperature, float min_p, float top_p, int top_k, uint64_t seed,
         int position, Ids allowed, Ids banned, Bias bias, float repetition, float frequency,
         float presence, Ids prompt, Ids output, nb::bytes mask, Address counts, Address biases) {
        const auto* bits = static_cast<const uint8_t*>(mask.data());
        new (draw) Draw{temperature,
                        min_p,
                        top_p,
                        top_k,
                        seed,
                        position,
                        std::move(allowed),
                        std::move(banned),
                        std::move(bias),
                        repetition,
                        frequency,
                        presence,
                        std::move(prompt),
                        std::move(output),
                        {bits, bits + mask.size()},
                        at<float>(counts),
                        at<float>(biases)};
      });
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
