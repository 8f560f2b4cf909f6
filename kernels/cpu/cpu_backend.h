#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace troupe::kernels {

// Weights and KV are bf16; activations and sums are fp32. A token's result depends neither on the number
// of threads nor on the other tokens of its step.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);

// The instruction sets that this processor can run, such as "AVX2". The first is the one used above.
std::vector<std::string> cpu_instruction_sets();
std::unique_ptr<Backend> make_cpu_backend_for(const std::string& instruction_set,
                                              const BackendOptions& options);

}  // namespace troupe::kernels
