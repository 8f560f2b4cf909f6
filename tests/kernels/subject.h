#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace troupe::kernels::conformance {

// What a back end rounds to bf16, which sets the tests' tolerances. `activations` includes unpacked weights.
enum class Rounding { nothing, keys_and_values, activations };

struct Subject {
  std::string name;
  std::function<std::unique_ptr<Backend>(const BackendOptions&)> make;
  Rounding rounding = Rounding::activations;
};

// Defined by the test program.
std::vector<Subject> backends_under_test();

}  // namespace troupe::kernels::conformance
