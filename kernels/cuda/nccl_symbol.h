#pragma once

namespace troupe::kernels::cuda {

// Loads NCCL the first time, so that a single GPU needs none. Throws if the library or the name is missing.
void* nccl_symbol(const char* name);

}  // namespace troupe::kernels::cuda
