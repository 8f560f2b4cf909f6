#pragma once

#include "runtime/engine/cache_layout.h"
#include "runtime/engine/options.h"
#include "runtime/model/sharding.h"

namespace troupe {

// Where one device's memory will go.
struct MemoryPlan {
  size_t weight_bytes = 0;
  size_t workspace_bytes = 0;
  size_t graph_bytes = 0;  // an allowance for the driver and the libraries
  size_t page_bytes = 0;
  int pages = 0;
  int max_context = 0;
  size_t adapter_bytes = 0;  // of one of rank 16 on all projections, in whole pages
  CacheLayout cache;

  size_t pool_bytes() const { return pages * page_bytes; }
  size_t state_bytes() const { return cache.state_pages * page_bytes; }  // of each running request
  size_t total_bytes() const { return weight_bytes + workspace_bytes + graph_bytes + pool_bytes(); }
  // What the pool holds if it holds nothing else, of sequences that are shorter than every window.
  int64_t tokens() const { return int64_t{pages} / cache.groups() * kernels::kPageTokens; }
  size_t adapters() const { return pool_bytes() / adapter_bytes; }
};

kernels::BackendOptions backend_options(const Architecture& architecture, const EngineOptions& options);

// Needs no device and reads no weight. Refuses a model that can't fit in `memory`, with the figures and
// the settings that would fit.
MemoryPlan plan_memory(const Architecture& architecture, const EngineOptions& options,
                       kernels::MemoryInfo memory);

// Such as "1.5 GiB".
std::string describe_bytes(size_t bytes);

}  // namespace troupe
