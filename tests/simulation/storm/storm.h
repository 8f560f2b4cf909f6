#pragma once

#include <cstdint>
#include <string>

namespace troupe::simulation {

struct StormReport {
  std::string finding;  // empty if all invariants held
  std::string history;
  uint64_t digest = 0;
  int answered = 0;
  int failed = 0;  // each beside a fault that explains it
  int changes = 0;
  int faults = 0;
  // With several heads:
  int elections = 0;
  bool had_split_brain = false;  // two that ran believed at once that they led
  int lost_disks = 0;
};

// A cluster of the seed's choosing serves requests and changes its adapters through a run of faults. Then all
// is mended, and it must come to rest. Three seeds in four have several heads.
StormReport run_storm(uint64_t seed, size_t history_lines);

}  // namespace troupe::simulation
