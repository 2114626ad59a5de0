// Python bindings for the sampler.
#include "binding.h"
#include "sampling.h"

namespace stoker {

void bind_sampling(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  using Ids = std::vector<int32_t>;
  using Bias = std::vector<std::pair<int32_t, float>>;
  nb::class_<SamplingMetadata>(m, "SamplingMetadata")
      .def("__init__", [](SamplingMetadata* params, float temperature, float min_p, float top_p,
                          int top_k, uint64_t seed, int position, Ids allowed_token_ids,
                          Ids banned_token_ids, Bias logit_bias, float repetition, float frequency,
                          float presence, Ids prompt_token_ids, Ids output_token_ids,
                          nb::bytes grammar_bitmask, Address count_table, Address bias_table) {
        const auto* bits = static_cast<const uint8_t*>(grammar_bitmask.data());
        new (params) SamplingMetadata{temperature,
                                      min_p,
                                      top_p,
                                      top_k,
                                      seed,
                                      position,
                                      std::move(allowed_token_ids),
                                      std::move(banned_token_ids),
                                      std::move(logit_bias),
                                      repetition,
                                      frequency,
                                      presence,
                                      std::move(prompt_token_ids),
                                      std::move(output_token_ids),
                                      {bits, bits + grammar_bitmask.size()},
                                      pointer<float>(count_table),
                                      pointer<float>(bias_table)};
      });
  nb::class_<LogprobRequest>(m, "LogprobRequest").def(nb::init<int, int, int, Ids>());
  nb::class_<Logprobs>(m, "Logprobs")
      .def_ro("value", &Logprobs::value)
      .def_ro("rank", &Logprobs::rank)
      .def_ro("top_ids", &Logprobs::top_ids)
      .def_ro("top_values", &Logprobs::top_values);

  dispatcher.def("sample",
                 [](Dispatcher& self, ViewTuple logits,
                    const std::vector<const SamplingMetadata*>& metadata, bool keep_processed) {
                   return sample(self.ctx, matrix_view(logits), metadata, keep_processed);
                 });
  dispatcher.def("compute_logprobs",
                 [](Dispatcher& self, ViewTuple logits, const std::vector<LogprobRequest>& requests,
                    bool normalize) {
                   return compute_logprobs(self.ctx, matrix_view(logits), requests, normalize);
                 });
}

}  // namespace stoker
