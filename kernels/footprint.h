#pragma once

// The memory that a back end will take, worked out with no device and no NVIDIA library.

#include <span>

#include "kernels/backend.h"

namespace troupe::kernels {

struct Footprint {
  size_t page_bytes = 0;
  size_t workspace_bytes = 0;  // all that it allocates but weights and the pool
  size_t graph_bytes = 0;  // an allowance for what the driver and the libraries take: graphs, kernels, NCCL
};

// `widths` has one for each call of make_activations.
Footprint cpu_footprint(const BackendOptions& options, std::span<const int> widths);
Footprint cuda_footprint(const BackendOptions& options, std::span<const int> widths);

}  // namespace troupe::kernels
