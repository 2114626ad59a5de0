// Run-time detection of the instruction sets (ISAs) that this processor supports.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace stoker {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// The compiled instruction sets that this processor can run, fastest first.
std::vector<Isa> supported_isas();

// Whether a thread reads memory fastest as one stream, prefetched far ahead. A Zen 5 reads four
// streams at half that rate, whereas a Zen 3 or a Xeon needs them to keep enough lines in flight.
bool processor_reads_in_order();

}  // namespace stoker
