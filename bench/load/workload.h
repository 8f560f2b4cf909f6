#pragma once

#include "bench/load/load.h"

namespace troupe::load {

struct PlannedRequest {
  double arrival = 0;  // in seconds after the start
  size_t model = 0;
  int input_tokens = 0;
  int output_tokens = 0;
  uint64_t prompt_seed = 0;
};

// Refuses bad options. `options.models` must be filled in.
std::vector<PlannedRequest> plan_requests(const Options& options);
std::string request_body(const Options& options, const PlannedRequest& request);

}  // namespace troupe::load
