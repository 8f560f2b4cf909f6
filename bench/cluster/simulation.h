#pragma once

// A cluster as a model of costs, around the real placement, eviction and scaling classes and a fake clock.

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/policy/scaling.h"

namespace troupe::bench {

enum class Routing {
  placement,
  least_loaded,
  hashing,          // consistent, by adapter
  bounded_hashing,  // the same, passing over workers with more than 1.25 times the mean load
};

// The defaults are those of an 8B model on one large GPU, with S-LoRA's trace and adapters of rank 16.
struct Scenario {
  Routing routing = Routing::placement;
  uint64_t seed = 1;
  int workers = 1000;
  int adapters = 1'000'000;  // asked for by Zipf's law
  double seconds = 24;       // the first half only warms the caches
  // The share of the full cluster's capacity that is asked for at each time.
  std::function<double(double)> demand = [](double) { return 0.7; };
  double seconds_between_kills = 10;  // on average; 0: none
  std::optional<ScalingOptions> scaling;

  int max_running = 64;
  uint64_t adapter_bytes = 84'000'000;
  int pool_adapters = 200;
  int cache_adapters = 800;
  double prefill_tokens_per_second = 25'000;
  double step_seconds = 0.02;
  double copy_bytes_per_second = 25e9;
  double fetch_bytes_per_second = 3e9;
  double start_seconds = 20;  // of a worker
};

struct Outcome {
  int64_t requests = 0;  // of the second half, like the rest
  int64_t pool_misses = 0;
  int64_t cache_misses = 0;
  double median_wait = 0;  // for the first token
  double p99_wait = 0;
  int kills = 0;
  double decision_seconds = 0;     // the mean, in real time
  std::vector<int> worker_counts;  // with scaling: each number that served
};

Outcome simulate(const Scenario& scenario);

}  // namespace troupe::bench
