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

// Those with the most instructions first; never empty.
const std::vector<InstructionSet>& instruction_sets();

// Makes a set's kernels ready to run. Without that, its matmuls may trap.
const Kernels& kernels_named(const std::string& name);

bool is_intel();

}  // namespace forerun
