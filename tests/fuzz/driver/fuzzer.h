#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace troupe::fuzz {

struct Fuzzer {
  std::string_view name;
  // Inputs to start from, which `run` must accept.
  std::vector<std::string> (*seeds)();
  // Refuses by throwing an Error. An internal Error or any other exception is a finding.
  void (*run)(std::string_view input);
};

// Each folder under tests/fuzz defines this.
std::vector<Fuzzer> fuzzers();

}  // namespace troupe::fuzz
