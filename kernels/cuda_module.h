#pragma once

// What libtroupe_cuda.so exports. It is loaded on demand, so that Troupe starts without NVIDIA's libraries.

#include "kernels/backend.h"

extern "C" {
// Throws std::runtime_error with the cause if there is no usable driver.
int troupe_cuda_device_count();
// The caller owns the result.
troupe::kernels::Backend* troupe_cuda_create(const troupe::kernels::BackendOptions* options);
}
