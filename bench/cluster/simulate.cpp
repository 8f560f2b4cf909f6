// Compares Troupe's placement with other routings on one trace and one run of faults, then follows a load
// that rises and falls. Exits 1 if placement misses a target that doesn't depend on this machine's speed.

#include <fmt/format.h>

#include <map>
#include <string>

#include "simulation.h"

using namespace troupe;
using namespace troupe::bench;

namespace {

Outcome run(Scenario scenario, Routing routing, const char* name) {
  scenario.routing = routing;
  Outcome outcome = simulate(scenario);
  const auto percent = [&](int64_t count) { return 100.0 * count / outcome.requests; };
  fmt::print("{:<16} {:>9} {:>6} {:>10.1f}% {:>11.1f}% {:>9.3f} s {:>9.3f} s {:>7.2f} µs\n", name,
             outcome.requests, outcome.kills, percent(outcome.pool_misses), percent(outcome.cache_misses),
             outcome.median_wait, outcome.p99_wait, outcome.decision_seconds * 1e6);
  std::fflush(stdout);
  return outcome;
}

bool follows_load(uint64_t seed) {
  const Outcome outcome = simulate({.seed = seed,
                                    .workers = 3,
                                    .adapters = 1000,
                                    .seconds = 900,
                                    .demand = [](double time) { return time > 60 && time < 400 ? 0.8 : 0.1; },
                                    .seconds_between_kills = 0,
                                    .scaling = ScalingOptions{.min_workers = 1, .max_workers = 3}});
  fmt::print("workers under a load that rises and falls: {}\n", fmt::join(outcome.worker_counts, " → "));
  return outcome.worker_counts == std::vector{1, 2, 3, 2, 1};
}

}  // namespace

int main(int argc, char** argv) {
  Scenario scenario;
  std::map<std::string, long> options{{"--workers", scenario.workers},
                                      {"--adapters", scenario.adapters},
                                      {"--seconds", scenario.seconds},
                                      {"--seed", scenario.seed}};
  for (int i = 1; i < argc; i += 2) {
    if (!options.contains(argv[i]) || i + 1 == argc || (options[argv[i]] = std::atol(argv[i + 1])) < 1) {
      fmt::print(stderr, "usage: bench_simulate [--workers N] [--adapters N] [--seconds N] [--seed N]\n");
      return 2;
    }
  }
  scenario.workers = options["--workers"];
  scenario.adapters = options["--adapters"];
  scenario.seconds = options["--seconds"];
  scenario.seed = options["--seed"];

  fmt::print(
      "routing           requests  kills pool misses cache misses median wait    p99 wait   decision\n");
  const Outcome ours = run(scenario, Routing::placement, "placement");
  const Outcome least_loaded = run(scenario, Routing::least_loaded, "least loaded");
  const Outcome hashing = run(scenario, Routing::hashing, "hashing");
  run(scenario, Routing::bounded_hashing, "bounded hashing");
  const bool met = 2 * ours.pool_misses <= least_loaded.pool_misses && ours.p99_wait <= hashing.p99_wait;
  return follows_load(scenario.seed) && met ? 0 : 1;
}
