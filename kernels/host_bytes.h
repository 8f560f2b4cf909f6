#pragma once

#include <cstddef>
#include <memory>

namespace troupe::kernels {

// Ordinary memory, aligned to a cache line and not zeroed, that leaves the process's resident memory when it
// is freed. It serves as Backend::allocate_host where there is no device.
std::shared_ptr<std::byte[]> allocate_plain(size_t bytes);

}  // namespace troupe::kernels
