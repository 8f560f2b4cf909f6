#pragma once

// What this process may use of the machine, within the limits of its control groups (version 1 or 2).
// `root` is where /proc and /sys are mounted.

#include <filesystem>

#include "kernels/backend.h"

namespace troupe::kernels::cpu {

int usable_cores(const std::filesystem::path& root = "/");
MemoryInfo usable_memory(const std::filesystem::path& root = "/");

}  // namespace troupe::kernels::cpu
