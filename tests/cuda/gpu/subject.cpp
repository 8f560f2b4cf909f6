// The conformance tests on a real GPU. Without one they are skipped.

#define CATCH_CONFIG_EXTERNAL_INTERFACES
#include <catch2/catch.hpp>
#include <cstdlib>
#include <iostream>

#include "runtime/engine/devices.h"
#include "tests/cuda/graph_tools.h"

namespace {

class SkipWithoutGpu : public Catch::TestEventListenerBase {
 public:
  using TestEventListenerBase::TestEventListenerBase;

  void testRunStarting(const Catch::TestRunInfo&) override {
    if (troupe::detect_devices().front() != "cpu") return;
    std::cout << "SKIPPED: there is no GPU" << std::endl;
    std::exit(77);
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SkipWithoutGpu)

std::vector<troupe::kernels::conformance::Subject> troupe::kernels::conformance::backends_under_test() {
  return {{"cuda:0", [](const BackendOptions& options) { return open_device("cuda:0", options); }}};
}

std::optional<int> troupe::kernels::conformance::graph_launches() { return std::nullopt; }
