#include <catch2/catch.hpp>
#include <numeric>

#include "runtime/policy/lru.h"
#include "runtime/policy/placement.h"
#include "runtime/policy/popularity.h"
#include "runtime/policy/scaling.h"
#include "runtime/policy/waiting_limit.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

const Instant kStart = Instant() + 1h;

// Workers 1 to n, each on the node of its own number.
Placement with_workers(NodeId count) {
  Placement placement;
  for (NodeId node = 1; node <= count; ++node)
    placement.set_open(placement.add_worker(node, {64, 10'000}), true);
  return placement;
}

}  // namespace

TEST_CASE("placement prefers the adapter's worker until its queue costs more than the fetch") {
  Placement placement = with_workers(50);
  placement.set_resident(37, "sql", true);
  const Demand small{"sql", 1'000'000, 10}, large{"sql", 500'000'000, 10};
  placement.set_load(37, {3, 0});
  CHECK(placement.place(small, kStart) == 37U);
  placement.set_load(37, {30, 0});
  CHECK(placement.place(large, kStart) == 37U);
  CHECK(placement.place(small, kStart) != 37U);
}

TEST_CASE("a node's cache beats a fetch, and a pool beats a cache") {
  Placement placement = with_workers(50);
  const NodeId cached[] = {20};
  const Demand demand{.adapter = "sql", .adapter_bytes = 80'000'000, .tokens = 10, .cached_on = cached};
  CHECK(placement.place(demand, kStart) == 20U);
  placement.set_load(20, {});
  placement.set_resident(41, "sql", true);
  CHECK(placement.place(demand, kStart + 1min) == 41U);
}

TEST_CASE("requests for a cold adapter follow the first, and a burst spreads before any report") {
  Placement placement = with_workers(4);
  const auto first = placement.place({"cold", 80'000'000, 10}, kStart);
  CHECK(placement.place({"cold", 80'000'000, 10}, kStart + 10ms) == first);

  placement = with_workers(4);
  std::map<WorkerId, int> counts;
  for (int i = 0; i < 40; ++i) ++counts[placement.place({"", 0, 10}, kStart).value_or(0)];
  CHECK(counts == std::map<WorkerId, int>{{1, 10}, {2, 10}, {3, 10}, {4, 10}});
}

TEST_CASE("placement counts a cached prefix, within its scope, until it is pushed out") {
  Placement placement = with_workers(3);
  std::vector<int32_t> prompt(1100);
  std::iota(prompt.begin(), prompt.end(), 0);
  const auto place = [&](std::string_view scope) {
    const std::vector<PrefixMark> marks = mark_prefixes(prompt, scope);
    const WorkerId chosen = placement.place({.tokens = 1100, .prefixes = marks}, kStart).value_or(0);
    placement.set_load(chosen, {5, 0});
    return chosen;
  };
  const WorkerId home = place("tenant");
  prompt.back() = 7;
  CHECK(place("tenant") == home);
  CHECK(place("other tenant") != home);

  for (WorkerId id = 1; id <= 3; ++id) placement.set_open(id, id == home);
  placement.place({"", 0, 20'000}, kStart);
  for (WorkerId id = 1; id <= 3; ++id) placement.set_open(id, true);
  placement.set_load(home, {5, 0});
  CHECK(place("tenant") != home);
}

TEST_CASE("closed, removed and avoided workers get nothing") {
  Placement placement = with_workers(3);
  for (WorkerId id = 1; id <= 3; ++id) placement.set_resident(id, "sql", true);
  placement.set_open(1, false);
  placement.remove_worker(2);
  CHECK(placement.place({"sql"}, kStart) == 3U);
  CHECK_FALSE(placement.place({.adapter = "sql", .avoid = 3}, kStart));
}

TEST_CASE("an adapter that all nodes want leaves the store once and spreads as a tree") {
  constexpr NodeId kNodes = 27;
  CacheMap caches;
  int from_store = 0, rounds = 0;
  for (; caches.holders("hot").size() < kNodes; ++rounds) {
    REQUIRE(rounds < 10);
    std::vector<NodeId> fetching;
    std::map<NodeId, int> feeding;
    for (NodeId node = 1; node <= kNodes; ++node) {
      if (std::ranges::count(caches.holders("hot"), node)) continue;
      const FetchSource source = caches.choose_source(node, "hot", {});
      if (source.kind != FetchSource::wait) fetching.push_back(node);
      if (source.kind == FetchSource::store) ++from_store;
      if (source.kind == FetchSource::peer) CHECK(++feeding[source.node] <= CacheMap::kFanOut);
    }
    for (const NodeId node : fetching) caches.set_held(node, "hot", true);
  }
  CHECK(from_store == 1);
  CHECK(rounds == 4);  // 1, 3, 9, 27
  CHECK(caches.take_replicated() == std::set<std::string>{"hot"});
}

TEST_CASE("a fetch falls back when its source fails or its forerunner dies") {
  CacheMap caches;
  caches.set_held(1, "a", true);
  const NodeId tried[] = {1};
  CHECK(caches.choose_source(2, "a", {}).node == 1);
  CHECK(caches.choose_source(2, "a", tried).kind == FetchSource::store);
  CHECK(caches.choose_source(3, "a", tried).kind == FetchSource::wait);
  caches.remove_node(2);
  CHECK(caches.choose_source(3, "a", tried).kind == FetchSource::store);
}

TEST_CASE("a cache evicts the demoted, then the longest unused, and never passes its budget") {
  Lru<int> cache(100);
  const auto put = [&](const char* key, uint64_t weight) {
    std::string evicted;
    for (const auto& entry : cache.put(key, 0, weight)) evicted += entry.key;
    CHECK(cache.used() <= 100);
    return evicted;
  };
  for (const char* key : {"a", "b", "c"}) CHECK(put(key, 30).empty());
  cache.use("a");
  CHECK(put("d", 30) == "b");
  cache.demote("d");
  CHECK(put("e", 60) == "dc");
  CHECK(put("f", 101) == "f");
  CHECK(cache.erase("a"));
  CHECK(cache.used() == 60);
}

TEST_CASE("popularity follows recent requests") {
  Popularity popularity(10s);
  for (int i = 0; i < 100; ++i) popularity.count("old", kStart);
  for (int i = 0; i < 20; ++i) popularity.count("new", kStart + 30s);
  CHECK(popularity.hottest(5, 0, kStart + 30s) == std::vector<std::string>{"new", "old"});
  CHECK(popularity.hottest(5, 15, kStart + 30s) == std::vector<std::string>{"new"});
  CHECK(popularity.hottest(5, 0, kStart + 10min).empty());
}

TEST_CASE("scaling follows a load that rises and falls, and ignores a spike") {
  Scaling scaling({.min_workers = 1, .max_workers = 3, .up_after = 3s, .down_after = 20s});
  std::vector<int> history{1};
  int starting_for = 0;
  for (int second = 0; second < 300; ++second) {
    // In full batches. It would take four workers at its peak, and falls to just over one's.
    const double demand = second == 10 || (second >= 30 && second < 100) ? 4
                          : second < 30 || second >= 200                 ? 0.2
                                                                         : 1.1;
    const int workers = history.back();
    if (second == 29) CHECK(history.size() == 1);
    if (second == 199) CHECK(workers == 3);
    const ClusterLoad load{workers, demand > workers ? 5s : 0s, 0.1, demand / workers};
    const ScalingStep step = scaling.decide(load, kStart + std::chrono::seconds(second));
    if (starting_for > 0) CHECK(step == ScalingStep::hold);
    if (starting_for > 0 && --starting_for == 0) history.push_back(workers + 1);
    if (step == ScalingStep::grow) starting_for = 10;
    if (step == ScalingStep::shrink) history.push_back(workers - 1);
  }
  CHECK(history == std::vector{1, 2, 3, 2, 1});
}

TEST_CASE("scaling grows on pool pressure, and again after a start that never came") {
  Scaling scaling({.max_workers = 2, .up_after = 0s, .start_timeout = 60s});
  const ClusterLoad full{.workers = 1, .pool_pressure = 0.95};
  CHECK(scaling.decide(full, kStart) == ScalingStep::grow);
  CHECK(scaling.decide(full, kStart + 59s) == ScalingStep::hold);
  CHECK(scaling.decide(full, kStart + 61s) == ScalingStep::grow);
}

TEST_CASE("the 4,097th waiting request is refused, but not another tenant's first") {
  WaitingLimit limit;
  for (int i = 0; i < 4096; ++i) limit.admit("flood", 1);
  CHECK_THROWS_WITH(limit.admit("flood", 1), Catch::Contains("4096 requests"));
  limit.admit("quiet", 1);
  limit.release("flood", 2);
  CHECK_NOTHROW(limit.admit("flood", 1));
}

}  // namespace troupe
