#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace troupe {

// What `devices: auto` means here: every usable GPU as "cuda:N", or else "cpu".
std::vector<std::string> detect_devices();

// Loads the CUDA module, for the life of the process. Throws std::runtime_error with the cause if it can't.
void* cuda_symbol(const char* name);

// Refuses a malformed name, and says why a GPU can't be used.
std::unique_ptr<kernels::Backend> open_device(const std::string& device, kernels::BackendOptions options);

}  // namespace troupe
