// Which sets of kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace forerun {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Fastest first; never empty.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace forerun
