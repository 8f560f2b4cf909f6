#pragma once

#include <vector>

#include "kernels/cpu/simd.h"

namespace troupe::kernels::cpu {

// The loops for AVX-512 BF16 and AMX, with plain C++ in place of those instructions, so that any machine
// tests them.
std::vector<const Simd*> stand_in_simd();

}  // namespace troupe::kernels::cpu
