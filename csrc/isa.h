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

}  // namespace stoker
