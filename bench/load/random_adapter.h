#pragma once

#include <filesystem>
#include <span>

#include "runtime/model/architecture.h"

namespace troupe::load {

// Writes a PEFT folder of small random bf16 weights. `targets` are names such as "q_proj"; none means every
// linear layer.
void write_random_adapter(const std::filesystem::path& folder, const Architecture& architecture, int rank,
                          std::span<const std::string> targets, uint64_t seed);

// Writes `count` of them into subfolders, with the `ranks` in turn. Returns their names, such as bench-7-r16.
std::vector<std::string> write_random_adapters(const std::filesystem::path& folder,
                                               const Architecture& architecture, int count,
                                               std::span<const int> ranks,
                                               std::span<const std::string> targets = {}, uint64_t seed = 0);

}  // namespace troupe::load
