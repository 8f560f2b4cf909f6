#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace troupe::kernels {

namespace cpu {
struct Simd;
}

// Weights and KV are bf16, and sums are fp32. Matrix instructions round a product's other operand to bf16
// too. A token's result depends neither on the number of threads nor on the other tokens of its step.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, const cpu::Simd& instructions);

// The instruction sets that this processor can run, such as "AVX2". The first is the one in use: the fastest,
// unless TROUPE_CPU_INSTRUCTIONS names another.
std::vector<std::string> cpu_instruction_sets();

}  // namespace troupe::kernels
