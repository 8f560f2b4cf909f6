#include <future>

#include "actors/system/network.h"
#include "runtime/transfer/transfers.h"
#include "test_cluster.h"

namespace troupe::test {
namespace {

using client::NodeState;

// Reads until the answer has that many tokens, or to its end.
void read_tokens(client::Stream& stream, client::Completion& answer, size_t count = SIZE_MAX) {
  while (answer.tokens.size() < count) {
    const auto update = stream.next();
    if (!update) return;
    if (update->start) answer.start = *update->start;
    answer.tokens.insert(answer.tokens.end(), update->tokens.begin(), update->tokens.end());
  }
}

// A lost or repeated token would change the log-probabilities of those after it.
void check_unbroken(const client::Client& client, const std::string& model,
                    const client::Completion& answer) {
  REQUIRE(answer.tokens.size() == 1500);
  client::Request again{.model = {model},
                        .prompt = {.token_ids = answer.start.prompt_token_ids},
                        .max_tokens = 0,
                        .score_prompt = true};
  for (const client::Token& token : answer.tokens) again.prompt.token_ids.push_back(token.piece.id);
  const std::vector<client::Token> scores = client.complete(again).prompt;
  float worst = 0;
  for (size_t i = 0; i < answer.tokens.size(); ++i) {
    const float rescored = scores.at(answer.start.prompt_token_ids.size() + i).piece.logprob;
    worst = std::max(worst, std::abs(rescored - answer.tokens[i].piece.logprob));
  }
  CHECK(worst < 0.2);
}

// A node whose worker takes no second request until the first is over.
void one_at_a_time(NodeSettings& node) { node.workers[0].max_running = 1; }

}  // namespace

TEST_CASE("a stream goes on from another worker when its own is drained or dies") {
  TestCluster cluster;
  cluster.add({"r5"});
  const client::Client client = cluster.connect();
  // Company in the batch keeps the stream from ending early.
  const client::Stream company = client.stream(long_request("r5", 16));
  client::Stream stream = client.stream(long_request("r5", 1));
  client::Completion answer;
  read_tokens(stream, answer, 10);
  cluster.start("b");
  CHECK(cluster.status_of("b").cache.adapters_cached == 1);

  SECTION("drained") {
    client.drain("a");
    wait_until([&] { return cluster.stops == 1; });
    CHECK(cluster.status_of("a").state == NodeState::drained);
  }
  SECTION("dead") {
    cluster.kill("a");
    wait_until([&] { return cluster.status_of("a").state == NodeState::down; });
  }
  read_tokens(stream, answer);
  CHECK(cluster.status_of("b").workers.at(0).generated_tokens > 0);
  check_unbroken(client, "r5", answer);
}

TEST_CASE("a request that has lost two workers is not given to a third") {
  TestCluster cluster(std::vector<std::string>{});
  cluster.start("a", one_at_a_time);
  const client::Client client = cluster.connect();
  client::Stream stream = client.stream(long_request("", 128));
  const auto has_queue = [&](const char* node) { return cluster.status_of(node).workers.at(0).waiting > 20; };
  wait_until([&] { return has_queue("a"); });
  cluster.start("b", one_at_a_time);
  cluster.kill("a");
  wait_until([&] { return has_queue("b"); });
  cluster.start("c");
  cluster.kill("b");
  client::Completion answer;
  CHECK_THAT(failure_of([&] { read_tokens(stream, answer); }).message, Catch::Contains("two workers"));
  CHECK(matches_reference(client.complete(reference_request("base")), "base"));
}

TEST_CASE("a cold adapter that four nodes want at once leaves the store once") {
  const TestCluster cluster({"a", "b", "c", "d"});
  cluster.add({"r200"});
  const client::Client client = cluster.connect();
  client::Request request = long_request("r200", 128);
  request.max_tokens = 4;
  for (client::Stream stream = client.stream(request); stream.next();) {
  }
  uint64_t from_store = 0, from_peers = 0;
  for (const client::NodeStatus& node : client.status().nodes) {
    from_store += node.cache.store_fetches;
    from_peers += node.cache.peer_fetches;
  }
  CHECK(from_store == 1);
  CHECK(from_peers == 3);
  CHECK(matches_reference(client.complete(reference_request("r200")), "r200"));
}

TEST_CASE("a hot adapter gets a second copy") {
  const TestCluster cluster({"a", "b"});
  cluster.add({"r5"});
  const client::Client client = cluster.connect();
  const auto copies = [&] {
    return cluster.status_of("a").cache.adapters_cached + cluster.status_of("b").cache.adapters_cached;
  };
  for (int i = 0; i < 20; ++i) client.complete(reference_request("r5"));
  CHECK(copies() == 1);
  wait_until([&] {
    for (int i = 0; i < 20; ++i) client.complete(reference_request("r5"));
    return copies() == 2;
  });
}

TEST_CASE("another front serves while the head is away, and workers rejoin with what they hold") {
  TestCluster cluster;
  cluster.start("b", [](NodeSettings& node) { node.front = true; });
  cluster.add({"r5", "r16"});
  CHECK(matches_reference(cluster.connect().complete(reference_request("r5")), "r5"));
  const client::Client client = cluster.connect("b");

  cluster.kill("head");
  wait_until([&] { return !client.status().head_reachable; });
  CHECK(client.status().healthy);
  CHECK(client.list_adapters().adapters.size() == 2);
  client::Request burst = reference_request("r5");
  burst.n = 64;
  for (client::Stream stream = client.stream(burst); stream.next();) {
  }
  CHECK(matches_reference(client.complete(reference_request("r5")), "r5"));
  CHECK(failure_of([&] { client.remove_adapter("r5"); }).kind == client::FailureKind::unavailable);

  cluster.start("head");
  wait_until([&] {
    return cluster.status_of("a").state == NodeState::ready &&
           cluster.status_of("b").state == NodeState::ready;
  });
  CHECK(matches_reference(cluster.connect().complete(reference_request("r5")), "r5"));
  CHECK(cluster.status_of("a").cache.store_fetches + cluster.status_of("b").cache.store_fetches == 1);
  cluster.connect().add_adapter({.name = "r5", .source = adapter_path("r1"), .replace = true});
  CHECK(matches_reference(client.complete(reference_request("r5", "r1")), "r1"));
}

TEST_CASE("a node with another model or other weights is refused with the reason") {
  const TestCluster cluster;
  NodeSettings other = cluster.settings("b");
  SECTION("model") {
    other.model_folder = source_path("tests/data/models/qwen2");
    CHECK_THROWS_WITH(Node(other).wait_until_ready(kPatience), Catch::Contains("base model is qwen2"));
  }
  SECTION("weights") {
    other.random_weights = true;
    CHECK_THROWS_WITH(Node(other).wait_until_ready(kPatience), Catch::Contains("weights"));
  }
  CHECK(cluster.connect().status().nodes.size() == 2);
}

TEST_CASE("a node of another release, or with another UCX, is refused with the reason") {
  const TestCluster cluster(std::vector<std::string>{});
  const std::unique_ptr<Platform> platform =
      start_caf({cluster.credentials, kPatience, 1, [](const auto&) {}});
  Network network(*platform, "old");
  network.set_routes({[](const Sender&, const wire::Body&) {}});
  network.set_addresses(wire::kHead, {{"127.0.0.1", cluster.head_port}});
  const auto refusal_of = [&](const wire::Identity& identity) {
    return failure_in(network, wire::kHead, wire::ToScheduler(wire::Join{{"old", network.self()}, identity}))
        .message;
  };
  CHECK_THAT(refusal_of({"0.0.1", ucx_version()}), Catch::Contains("version of Troupe is 0.0.1"));
  CHECK_THAT(refusal_of({cluster.connect().status().version, "1.0"}),
             Catch::Contains("version of UCX is 1.0"));
}

TEST_CASE("the watchdog reports a step that runs too long") {
  std::promise<std::string> cause;
  TestCluster cluster(std::vector<std::string>{});
  cluster.start("a", [&](NodeSettings& node) {
    node.step_timeout = 0ms;
    node.on_failure = [&](const std::string& why) { cause.set_value(why); };
  });
  const client::Stream load = cluster.connect().stream(long_request("", 64));
  auto heard = cause.get_future();
  REQUIRE(heard.wait_for(kPatience) == std::future_status::ready);
  CHECK_THAT(heard.get(), Catch::Contains("a step on cpu"));
}

TEST_CASE("a shutdown lets running requests finish, refuses new ones and stops every node") {
  const TestCluster cluster;
  const client::Client client = cluster.connect();
  client::Stream stream = client.stream(long_request("", 2));
  client::Completion answer;
  read_tokens(stream, answer, 1);
  client.shut_down(kPatience);
  read_tokens(stream, answer);
  CHECK(answer.tokens.size() == 2 * 1500);
  CHECK(failure_of([&] { client.complete(reference_request("base")); }).kind ==
        client::FailureKind::unavailable);
  wait_until([&] { return cluster.stops == 2; });
}

TEST_CASE("workers go 1, 3, 1 with the load, and no request fails") {
  std::atomic<int> starts = 0;
  std::atomic<int> released = 0;
  TestCluster cluster({}, [&](NodeSettings& head) {
    // Any wait counts, since a fast machine works off the whole queue in 100 ms.
    head.head->autoscaling =
        Autoscaling{{.max_workers = 3, .queue_delay = 1ms, .up_after = 0s, .down_after = 500ms},
                    [&] { return ++starts > 0; },
                    [&](const std::string&) { ++released; }};
  });
  wait_until([&] { return starts == 1; });
  cluster.start("a", one_at_a_time);
  const client::Client client = cluster.connect();

  std::atomic<bool> busy = true;
  std::vector<std::future<void>> load(6);
  for (auto& stream : load) {
    stream = std::async(std::launch::async, [&] {
      while (busy) client.complete(long_request("", 1));
    });
  }
  const std::shared_ptr<void> end_load(nullptr, [&](void*) { busy = false; });
  for (const int count : {2, 3}) {
    wait_until([&] { return starts == count; });
    cluster.start(fmt::format("standby{}", count), [](NodeSettings& node) {
      one_at_a_time(node);
      node.standby = true;
    });
  }
  busy = false;
  for (auto& stream : load) CHECK_NOTHROW(stream.get());
  wait_until([&] { return released == 2 && cluster.stops == 2; });
  CHECK(starts == 3);
  CHECK(cluster.status_of("a").state == NodeState::ready);
}

}  // namespace troupe::test
