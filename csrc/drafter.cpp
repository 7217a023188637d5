// The drafter's part of the Python module. It works on the batch's own arrays, for many slots in one call.
#include <pybind11/stl.h>

#include "buffers.h"
#include "drafter.h"

namespace thermo {
namespace {

using Tokens = Array<int32_t>;
using Numbers = Array<const int64_t>;

void learn_prompt(Drafter& drafter, Ngrams& ngrams, py::handle prompt_in) {
  const Array<const int32_t> prompt("prompt", prompt_in, {kAny});
  drafter.learn(ngrams, 0, prompt.data(), 0, prompt[0]);
  ngrams.prompt_length = prompt[0];
}

// First all the slots' new tokens are counted, and then each gets drafts, written after its length in `tokens`.
// `ngrams`, `slots`, `limits` and `chances` have an entry for each of them; `traces` and `lengths` are by slot.
void propose(Drafter& drafter, const std::vector<Ngrams*>& ngrams, py::handle tokens_in, py::handle slots_in,
             py::handle traces_in, py::handle lengths_in, py::handle limits_in, float floor, py::handle chances_in) {
  const int64_t count = ngrams.size();
  const Tokens tokens("tokens", tokens_in, {kAny, kAny});
  const Numbers slots("slots", slots_in, {count}), limits("limits", limits_in, {count});
  const Numbers traces("traces", traces_in, {tokens[0]}), lengths("lengths", lengths_in, {tokens[0]});
  const Array<float> chances("chances", chances_in, {count, kMaxDrafts});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = slots.data()[i], limit = limits.data()[i];
    require(ngrams[i] && 0 <= slot && slot < tokens[0], "there is no such slot");
    const int64_t trace = traces.data()[slot], length = lengths.data()[slot];
    require(0 <= trace && trace < 1 << 24, "there is no such trace");
    require(0 <= limit && limit <= kMaxDrafts && 0 <= length && length <= tokens[1] - limit, "the drafts do not fit");
    std::vector<int64_t>& counted = ngrams[i]->counted;
    counted.resize(std::max<size_t>(counted.size(), trace + 1), ngrams[i]->prompt_length);
    drafter.learn(*ngrams[i], trace, tokens.data() + slot * tokens[1], counted[trace], length);
    counted[trace] = std::max(counted[trace], length);
  }
  std::fill_n(chances.data(), count * kMaxDrafts, 0.0f);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = slots.data()[i];
    drafter.propose(*ngrams[i], traces.data()[slot], tokens.data() + slot * tokens[1], lengths.data()[slot],
                    limits.data()[i], floor, chances.data() + i * kMaxDrafts);
  }
}

}  // namespace

void bind_drafter(py::module_& module) {
  py::class_<Ngrams>(module, "Ngrams").def(py::init<>()).def_property_readonly("nbytes", &Ngrams::bytes);
  py::class_<Drafter>(module, "NgramDrafter")
      .def(py::init<>())
      .def("learn_prompt", learn_prompt)
      .def("propose", propose);
}

}  // namespace thermo
