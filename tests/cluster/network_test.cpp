#include "cluster/host/network.h"

#include <catch2/catch.hpp>
#include <set>

namespace troupe {
namespace {

// By chance alone, seven of these would be picked twice.
TEST_CASE("a picked port is not picked again before its node has had time to take it") {
  std::set<uint16_t> ports;
  for (int i = 0; i < 500; ++i) ports.insert(pick_free_port("127.0.0.1"));
  CHECK(ports.size() == 500);
}

}  // namespace
}  // namespace troupe
