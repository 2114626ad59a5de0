// Which of the compiled instruction sets this machine can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace stoker {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// The fastest first.
std::vector<Isa> supported_isas();

}  // namespace stoker
