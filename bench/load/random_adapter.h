#pragma once

#include <filesystem>
#include <span>

#include "runtime/model/architecture.h"

namespace troupe::load {

// Writes a PEFT folder of small random bf16 weights. `targets` are names such as "q_proj"; none means every
// linear layer.
void write_random_adapter(const std::filesystem::path& folder, const Architecture& architecture, int rank,
                          std::span<const std::string> targets, uint64_t seed);

}  // namespace troupe::load
