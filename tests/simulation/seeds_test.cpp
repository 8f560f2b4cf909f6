// TROUPE_SEEDS=FIRST-LAST chooses the seeds. A single one prints its whole history.

#include <catch2/catch.hpp>

#include "tests/simulation/storm/storm.h"
#include "tests/simulation/world/cluster.h"

namespace troupe::simulation {
namespace {

constexpr size_t kShortHistory = 40;

uint64_t bytes_to_join(int nodes) {
  Cluster cluster(1);
  cluster.plan("head", true, 0);
  cluster.start_all();
  // One after another, so that no message can tell of several.
  for (int i = 0; i < nodes; ++i) {
    const std::string name = fmt::format("n{:04}", i);
    cluster.plan(name, false, 1, 4);
    cluster.start(name);
    REQUIRE(cluster.world.run_until([&] { return cluster.hosts.at(name).ready; }, 1min));
  }
  cluster.world.run_for(100ms);
  const uint64_t bytes = cluster.cables.bytes_sent();
  CHECK(std::ssize(cluster.status(cluster.connect("head")).nodes) == nodes + 1);
  return bytes;
}

void check_tenfold_join(int nodes) {
  const uint64_t few = bytes_to_join(nodes), many = bytes_to_join(10 * nodes);
  fmt::print("{} nodes join with {} bytes, and {} with {}\n", nodes, few, 10 * nodes, many);
  CHECK(many <= 120 * few);
}

}  // namespace

TEST_CASE("the invariants hold through each seed's faults", "[seeds]") {
  const char* chosen = std::getenv("TROUPE_SEEDS");
  const std::string range = chosen ? chosen : "1-300";
  const uint64_t first = std::stoull(range), last = std::stoull(range.substr(range.find('-') + 1));
  StormReport total;
  int split_brains = 0;
  for (uint64_t seed = first; seed <= last; ++seed) {
    const StormReport report = run_storm(seed, first == last ? SIZE_MAX : kShortHistory);
    if (first == last) fmt::print("{}digest {:x}\n", report.history, report.digest);
    if (!report.finding.empty()) {
      if (first != last) fmt::print("{}", report.history);
      FAIL_CHECK("TROUPE_SEEDS=" << seed << ": " << report.finding);
    }
    total.answered += report.answered;
    total.failed += report.failed;
    total.changes += report.changes;
    total.faults += report.faults;
    total.elections += report.elections;
    total.lost_disks += report.lost_disks;
    split_brains += report.had_split_brain ? 1 : 0;
  }
  fmt::print("{} answers, {} failures, {} changes, {} faults\n", total.answered, total.failed, total.changes,
             total.faults);
  fmt::print("{} elections, {} lost disks, {} seeds with a split brain\n", total.elections, total.lost_disks,
             split_brains);
  CHECK(total.answered > 0);
}

TEST_CASE("a seed replays exactly") {
  for (const uint64_t seed : {1, 2, 3, 4, 5}) {
    const StormReport first = run_storm(seed, SIZE_MAX), again = run_storm(seed, SIZE_MAX);
    CHECK(first.digest == again.digest);
    CHECK(first.history == again.history);
    CHECK(first.digest != run_storm(seed + 100, 0).digest);
  }
}

TEST_CASE("200 nodes join with at most 120 times the bytes of 20") { check_tenfold_join(20); }

TEST_CASE("1,000 nodes join with at most 120 times the bytes of 100", "[.thousand]") {
  check_tenfold_join(100);
}

}  // namespace troupe::simulation
