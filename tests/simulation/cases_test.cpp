// Cases that chance would seldom find, or that take minutes on a real clock.

#include <sqlite3.h>

#include <catch2/catch.hpp>

#include "tests/simulation/world/cluster.h"

namespace troupe::simulation {
namespace {

using client::FailureKind;

std::string outcome_of(const Answer& answer) {
  return answer.failure ? answer.failure->message : answer.fingerprint;
}

Result<Done> remove_name(Cluster& cluster, const client::Client& client, const std::string& name) {
  return cluster.await<Done>([&](auto done) { client.remove_adapter(name, done); });
}

}  // namespace

TEST_CASE("a front that was frozen through two changes serves neither old name") {
  Cluster cluster(GENERATE(range(0, 10)));
  cluster.plan("head", true);
  cluster.plan("front", true, 0);
  cluster.start_all();
  const client::Client admin = cluster.connect("head");
  // Its node's own client, as HTTP has: that connection outlasts a freeze.
  const client::Client user(cluster.hosts.at("front").cast->connection());
  cluster.put(admin, "removed", 1);
  cluster.put(admin, "replaced", 2);

  cluster.freeze("front", 10s);
  REQUIRE(remove_name(cluster, admin, "removed").ok());
  cluster.put(admin, "replaced", 3);
  REQUIRE_FALSE(cluster.world.runs(*cluster.hosts.at("front").process));
  const auto removed = cluster.generate(user, toy_request("removed", 4, 4));
  const auto replaced = cluster.generate(user, toy_request("replaced", 4, 4));
  CHECK(cluster.await(removed).failure.value_or(Failure{}).kind == FailureKind::not_found);
  CHECK(outcome_of(cluster.await(replaced)) == toy_adapter(3).fingerprint);
}

TEST_CASE("a front that has yet to notice its broken connection does not serve a removed name") {
  Cluster cluster(GENERATE(range(0, 30)));
  cluster.plan("head", true);
  cluster.plan("front", true, 0);
  cluster.start_all();
  const client::Client admin = cluster.connect("head"), user(cluster.hosts.at("front").cast->connection());
  cluster.put(admin, "removed", 1);
  cluster.cables.cut("head", "front", 2500ms);  // just long enough for both to give up
  REQUIRE(remove_name(cluster, admin, "removed").ok());
  CHECK(cluster.await(cluster.generate(user, toy_request("removed", 4, 4))).fingerprint.empty());
}

TEST_CASE("a front serves what it knows while the head is dead, frozen or cut off") {
  Cluster cluster(1, GENERATE(Milliseconds(2s), 200ms));
  cluster.plan("head", true, 0);
  cluster.plan("front", true);
  cluster.start_all();
  const client::Client user(cluster.hosts.at("front").cast->connection());
  cluster.put(user, "known", 1);
  cluster.await(cluster.generate(user, toy_request("known", 4, 4)));
  // A head that has restarted knows of no name in use.
  cluster.kill("head");
  cluster.start_all();
  cluster.world.run_for(1s);

  SECTION("dead") { cluster.kill("head"); }
  SECTION("frozen") { cluster.freeze("head", 1h); }
  SECTION("cut off") { cluster.cables.cut("head", "front", 1h); }
  for (int i = 0; i < 20; ++i) {
    cluster.freeze("front", i % 5 == 4 ? 1s : 0s);
    const auto answer = cluster.generate(user, toy_request("known", 4, 4));
    CHECK(outcome_of(cluster.await(answer)) == toy_adapter(1).fingerprint);
    CHECK(cluster.world.now() - answer->began < 8s);
    cluster.world.run_for(300ms);
  }
}

TEST_CASE("reading a pause takes one round to the fronts, and mends a copy that is behind") {
  Cluster cluster(1);
  cluster.plan("head", true);
  cluster.plan("front", true, 0);
  cluster.start_all();
  // So long that the bytes sent show how often it travels.
  const std::string tenant(1000, 't');
  const client::Client client(cluster.hosts.at("head").cast->connection());
  const auto is_paused = [&] {
    return cluster.await<client::Steered>([&](auto done) { client.steer({.tenant = tenant}, done); })
        .value()
        .paused;
  };
  const uint64_t before = cluster.cables.bytes_sent();
  CHECK_FALSE(is_paused());
  CHECK(cluster.cables.bytes_sent() - before < 3 * tenant.size());

  // As if the front that was spreading a pause had died half way.
  Network& head = cluster.hosts.at("head").cast->network();
  head.send(head.self(), wire::ToFront(wire::SetGates{{{tenant, 1, wire::Flow::frozen}}}));
  CHECK(is_paused());
  client::Request request = toy_request("base", 4, 4);
  request.tenant = tenant;
  const client::Client other = cluster.connect("front");
  const auto answer = cluster.generate(other, request);
  cluster.world.run_for(2s);
  CHECK_FALSE(answer->over);
}

TEST_CASE("a worker drops the requests of a front that has died") {
  Cluster cluster(1);
  cluster.plan("head", true, 1, /*pages=*/200);
  cluster.plan("front", true, 0);
  cluster.start_all();
  const client::Client user = cluster.connect("front"), admin = cluster.connect("head");
  cluster.generate(user, toy_request("base", 4, 2000));
  cluster.world.run_for(1s);
  REQUIRE(cluster.status(admin).nodes.at(0).workers.at(0).running == 1);
  cluster.kill("front");
  cluster.world.run_for(1s);
  CHECK(cluster.status(admin).nodes.at(0).workers.at(0).running == 0);
}

TEST_CASE("a head that comes back slowly, with other devices, is known by those") {
  Cluster cluster(1);
  cluster.plan("head", true, 1, /*pages=*/8);
  cluster.plan("front", true, 0);
  cluster.start_all();
  const client::Client client = cluster.connect("front");
  CHECK(cluster.await(cluster.generate(client, toy_request("base", 200, 4))).failure);
  cluster.kill("head");
  cluster.plan("head", true, 2, /*pages=*/16);
  cluster.start("head", /*load_time=*/5s);
  cluster.start_all();
  CHECK(outcome_of(cluster.await(cluster.generate(client, toy_request("base", 200, 4)))) == "base");
}

TEST_CASE("a node is drained by a head that has only just started") {
  Cluster cluster(1);
  cluster.plan("head", true, 0);
  cluster.plan("w", false);
  cluster.start_all();
  cluster.kill("head");
  cluster.freeze("w", 1s);
  cluster.start("head");
  const client::Client admin = cluster.connect("head");
  CHECK(cluster.await<Done>([&](auto done) { admin.drain("w", done); }).ok());
  CHECK(cluster.world.run_until([&] { return !cluster.hosts.at("w").cast; }, 1s));
  CHECK_FALSE(cluster.await<Done>([&](auto done) { admin.drain("nobody", done); }).ok());
}

TEST_CASE("a request that is handed over, queues for long and is handed over again goes on") {
  Cluster cluster(1);
  cluster.plan("head", true, 0);
  const auto add_worker = [&](const std::string& name) {
    cluster.plan(name, false, 1, 200).workers[0].max_running = 1;
    cluster.start(name);
    cluster.world.run_for(1s);
  };
  cluster.start_all();
  add_worker("a");
  const client::Client client = cluster.connect("head");
  client::Request request = toy_request("base", 4, 2000);
  request.n = 4;  // of 20 s each
  const auto answer = cluster.generate(client, request);
  add_worker("b");
  client.drain("a", [](const auto&) {});
  cluster.world.run_for(35s);
  add_worker("c");
  REQUIRE(cluster.status(client).nodes.at(1).workers.at(0).waiting > 0);
  client.drain("b", [](const auto&) {});
  CHECK(outcome_of(cluster.await(answer)) == "base");
}

TEST_CASE("a request that is handed over and queues for long outlasts a failed fetch") {
  Cluster cluster(1, /*peer_timeout=*/1h);
  cluster.plan("head", true, 0);
  cluster.plan("a", false, 1, 200);
  cluster.start_all();
  const client::Client client = cluster.connect("head");
  cluster.put(client, "name", 1);
  const auto answer = cluster.generate(client, toy_request("name", 4, 2000));
  cluster.world.run_for(1s);
  cluster.cables.transfer_fails = [] { return true; };  // so that the next node can't warm up
  cluster.plan("b", false, 1, 200);
  cluster.start_all();

  cluster.freeze("b", 35s);
  REQUIRE(cluster.await<Done>([&](auto done) { client.drain("a", done); }).ok());
  cluster.world.run_for(37s);
  cluster.cables.transfer_fails = [] { return false; };
  CHECK(outcome_of(cluster.await(answer)) == toy_adapter(1).fingerprint);
}

TEST_CASE("a change that is committed is answered and announced, though the catalogue then fails") {
  Cluster cluster(1);
  cluster.plan("head", true);
  cluster.plan("front", true, 0);
  cluster.start_all();
  const client::Client client = cluster.connect("front");
  cluster.put(client, "name", 1);
  bool committed = false;
  cluster.catalogue_fails = [&](int action, std::string_view subject) {
    committed |= action == SQLITE_TRANSACTION && subject == "COMMIT";
    return committed && action == SQLITE_SELECT;
  };
  CHECK(remove_name(cluster, client, "name").ok());
  CHECK(committed);
  CHECK_THAT(outcome_of(cluster.await(cluster.generate(client, toy_request("name", 4, 4)))),
             Catch::Contains("catalogue"));
  cluster.world.run_for(1s);
  cluster.catalogue_fails = nullptr;
  CHECK_THAT(outcome_of(cluster.await(cluster.generate(client, toy_request("name", 4, 4)))),
             Catch::Contains("no model"));

  // What could not be collected then is collected later.
  cluster.world.run_for(15s);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(cluster.folder.path()))
    CHECK(entry.path().stem().string().size() < 62);
}

TEST_CASE("a request whose adapter can't be fetched fails with the fetch's cause") {
  Cluster cluster(GENERATE(range(0, 8)));
  cluster.plan("head", true, 0);
  cluster.plan("w", false);
  cluster.start_all();
  const client::Client client = cluster.connect("head");
  cluster.put(client, "name", 1);
  cluster.cables.transfer_fails = [] { return true; };
  CHECK_THAT(outcome_of(cluster.await(cluster.generate(client, toy_request("name", 4, 4)))),
             Catch::Contains("the transfer from head failed"));
}

TEST_CASE("an adapter in the node's RAM overtakes many that are still to be fetched") {
  Cluster cluster(1, /*peer_timeout=*/1h);
  cluster.plan("head", true, 0);
  cluster.plan("front", true, 0);
  cluster.plan("w", false, 1, /*pages=*/5);
  cluster.start_all();
  const client::Client client = cluster.connect("front");
  for (int i = 0; i < 42; ++i) cluster.put(client, std::to_string(i), i);
  // The second takes the first one's place in the pool.
  for (const int toy : {1, 2})
    REQUIRE(outcome_of(cluster.await(cluster.generate(client, toy_request(std::to_string(toy), 4, 4)))) ==
            toy_adapter(toy).fingerprint);
  REQUIRE(cluster.status(client).nodes.at(2).workers.at(0).adapters_resident == 1);

  cluster.freeze("head", 1min);
  const auto cold = cluster.generate(client, toy_request("0", 4, 4));
  for (int i = 3; i < 42; ++i) cluster.generate(client, toy_request(std::to_string(i), 4, 4));
  cluster.world.run_for(5s);
  CHECK_FALSE(cluster.await(cluster.generate(client, toy_request("1", 4, 4))).failure);
  CHECK_FALSE(cluster.world.runs(*cluster.hosts.at("head").process));
  CHECK_FALSE(cluster.await(cold).failure);
}

TEST_CASE("a request that fits only the larger of two pools is served there") {
  Cluster cluster(1);
  cluster.plan("head", true, 0);
  cluster.plan("large", false, 1, 16);
  cluster.plan("small", false, 1, 8);
  cluster.start_all();
  const client::Client client = cluster.connect("head");
  cluster.put(client, "name", 2);
  std::vector<std::shared_ptr<Answer>> answers;
  for (int i = 0; i < 8; ++i) {
    answers.push_back(cluster.generate(client, toy_request("base", 190, 10)));  // by its tokens
    answers.push_back(cluster.generate(client, toy_request("name", 110, 10)));  // with its adapter
  }
  for (const auto& answer : answers) CHECK_FALSE(cluster.await(answer).failure);

  // The small pool's refusal is no reason to give up on a large one that restarts.
  cluster.freeze("large", 1s);
  for (auto& answer : answers) answer = cluster.generate(client, toy_request("name", 110, 10));
  cluster.world.run_for(500ms);
  cluster.kill("large");
  cluster.world.run_for(3s);
  cluster.start_all();
  for (const auto& answer : answers) CHECK(outcome_of(cluster.await(answer)) == toy_adapter(2).fingerprint);

  const auto too_large = cluster.generate(client, toy_request("name", 240, 10));
  CHECK_THAT(outcome_of(cluster.await(too_large)), Catch::Contains("raise `pool`"));
  CHECK(cluster.world.now() - too_large->began < 2s);
}

}  // namespace troupe::simulation
