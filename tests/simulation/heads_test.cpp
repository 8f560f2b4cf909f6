// Cases of several heads that chance would seldom find.

#include <catch2/catch.hpp>

#include "runtime/etcd/log.h"
#include "runtime/store/library.h"
#include "tests/simulation/world/receipts.h"

namespace troupe::simulation {
namespace {

using Catch::Contains;
using Names = std::vector<std::string>;

// "head" leads at first. The client is that of a front which is no head.
struct ThreeHeads {
  ThreeHeads() {
    for (const char* name : {"head", "b", "c"}) cluster.plan(name, true, 0);
    cluster.plan("w", true);
    cluster.plan_heads({"head", "b", "c"}, /*log_bytes=*/4000);
    cluster.start_all();
    REQUIRE(cluster.leaders() == Names{"head"});
  }

  client::Client within(const std::string& node) {
    return client::Client(cluster.hosts.at(node).cast->connection());
  }
  Store& store_of(const std::string& head) { return cluster.hosts.at(head).cast->library().store(); }

  std::string ask(const std::string& front, const std::string& name) {
    const auto answer = cluster.generate(within(front), toy_request(name, 4, 4));
    return cluster.await(answer).failure ? answer->failure.value_or(Failure{}).message : answer->fingerprint;
  }

  void cut_off(const std::string& head, Duration time) {
    for (const char* other : {"head", "b", "c", SimulatedEtcd::kHost}) {
      if (other != head) cluster.cables.cut(head, other, time);
    }
  }

  Cluster cluster{static_cast<uint64_t>(GENERATE(range(0, 4)))};
};

}  // namespace

TEST_CASE_METHOD(ThreeHeads, "a leader that wakes serves no old name, and its writes are fenced") {
  cluster.put(within("w"), "name", 1);
  cluster.freeze("head", 20s);
  cluster.world.run_for(5s);
  cluster.put(within("w"), "name", 2);

  // As a thread that stood just before its write would go on. It is even given the newest tip.
  const auto tip = [&] { return etcd::Tip::parse(cluster.etcd.entries.at(etcd::kTipKey).value); };
  const etcd::Tip before = tip();
  const etcd::Term old{1, cluster.hosts.at("head").cast->network().self()};
  CHECK_FALSE(
      etcd::append_to_log(*cluster.etcd.client_of(cluster.hosts.at("head").process), old, before, "late"));
  CHECK_THROWS_WITH(store_of("head").remove("name"), Contains("lost the lead"));
  CHECK(tip() == before);

  CHECK(ask("head", "name") == toy_adapter(2).fingerprint);
  cluster.world.run_for(2s);
  CHECK(cluster.leaders().size() == 1);
}

TEST_CASE_METHOD(ThreeHeads,
                 "the nodes leave a leader that reaches them, but neither etcd nor the other heads") {
  cluster.put(within("w"), "name", 1);
  cut_off("head", 1min);
  cluster.world.run_for(6s);
  CHECK(cluster.leaders().size() == 2);
  CHECK_THROWS_WITH(cluster.put(within("head"), "name", 3), Contains("second head"));
  cluster.put(within("w"), "name", 2);
  CHECK(ask("w", "name") == toy_adapter(2).fingerprint);
  cluster.world.run_for(1min);
  CHECK(ask("head", "name") == toy_adapter(2).fingerprint);
}

TEST_CASE_METHOD(ThreeHeads, "no node goes back to a deposed leader when the next one dies") {
  cluster.put(within("w"), "name", 1);
  cut_off("head", 1min);
  cluster.world.run_for(6s);
  cluster.put(within("w"), "name", 2);
  REQUIRE(ask("w", "name") == toy_adapter(2).fingerprint);
  cluster.kill("b");
  cluster.kill("c");
  cluster.world.run_for(5s);
  CHECK(ask("w", "name") == toy_adapter(2).fingerprint);
  CHECK(cluster.leaders().empty());
}

TEST_CASE_METHOD(ThreeHeads, "a leader that can't reach etcd hears of its successor from the other heads") {
  cut_off("head", 10s);
  cluster.cables.cut("head", "w", 1min);
  cluster.cables.cut("head", SimulatedEtcd::kHost, 1min);
  cluster.world.run_for(14s);
  CHECK(cluster.leaders().size() == 1);
}

TEST_CASE_METHOD(ThreeHeads, "a new leader borrows the removed content that a request still needs") {
  cluster.kill("b");
  cluster.put(within("w"), "name", 1);
  cluster.cables.transfer_fails = [] { return true; };
  const auto answer = cluster.generate(within("w"), toy_request("name", 4, 4));
  cluster.world.run_for(500ms);
  REQUIRE(cluster.await<Done>([&](auto done) { within("w").remove_adapter("name", done); }).ok());
  cluster.kill("head");
  cluster.freeze("c", 6s);
  cluster.start("b");
  cluster.world.run_for(5s);
  REQUIRE(cluster.leaders() == Names{"b"});
  cluster.cables.transfer_fails = [] { return false; };
  CHECK_FALSE(cluster.await(answer).failure);
}

TEST_CASE_METHOD(ThreeHeads, "with etcd away a cold adapter is served, and a change fails at once") {
  cluster.put(within("w"), "name", 1);
  cluster.etcd.go_away(1min, /*extends_leases=*/false);
  cluster.world.run_for(30s);
  CHECK(ask("w", "name") == toy_adapter(1).fingerprint);
  CHECK_THROWS_WITH(cluster.put(within("w"), "name", 2), Contains("etcd is away"));
  cluster.world.run_for(35s);
  cluster.put(within("w"), "name", 3);
  CHECK(cluster.await<client::Usage>([&](auto done) { within("w").usage({}, done); })
            .value()
            .rows.at(0)
            .generated_tokens == 4);
}

TEST_CASE_METHOD(ThreeHeads, "with no second head, nothing is added but a name can be removed") {
  cluster.put(within("w"), "name", 1);
  cluster.kill("b");
  cluster.kill("c");
  CHECK_THROWS_WITH(cluster.put(within("w"), "other", 2), Contains("second head's disk"));
  CHECK(cluster.await<Done>([&](auto done) { within("w").remove_adapter("name", done); }).ok());
}

TEST_CASE_METHOD(ThreeHeads, "etcd's log stays short, and a head that was away catches up and collects") {
  cluster.put(within("w"), "removed", 30);
  cluster.world.run_for(1s);
  cluster.kill("c");
  REQUIRE(cluster.await<Done>([&](auto done) { within("w").remove_adapter("removed", done); }).ok());
  for (int i = 0; i < 60; ++i) {
    cluster.put(within("w"), "name", i % 20);
    cluster.world.run_for(1s);
  }
  CHECK(cluster.etcd.entries.size() < 35);
  cluster.start_all();
  cluster.world.run_for(4min);
  Receipts(cluster).check_disks({"head", "b", "c"});
  for (const char* head : {"head", "b", "c"}) CHECK(store_of(head).totals().contents == kKeptVersions);
}

TEST_CASE_METHOD(ThreeHeads, "a leader that can't get the content gives way to a head that has it") {
  cluster.put(within("w"), "name", 1);
  cluster.world.run_for(1s);
  for (const char* head : {"head", "b", "c"}) cluster.kill(head);
  cluster.erase_disk("head");
  cluster.cables.transfer_fails = [] { return true; };
  cluster.start("head");
  cluster.world.run_for(10s);
  REQUIRE(cluster.leaders() == Names{"head"});
  cluster.start("b");
  cluster.world.run_for(5s);
  CHECK(cluster.leaders() == Names{"b"});
}

TEST_CASE_METHOD(ThreeHeads, "a head's store is not overwritten from an etcd that has lost changes") {
  const auto earlier = cluster.etcd.entries;
  cluster.put(within("w"), "name", 1);
  cluster.world.run_for(1s);
  for (const char* head : {"head", "b", "c"}) cluster.kill(head);
  cluster.etcd.entries = earlier;
  CHECK_THROWS_WITH(cluster.start("b"), Contains("holds changes that etcd's catalogue lacks"));
}

}  // namespace troupe::simulation
