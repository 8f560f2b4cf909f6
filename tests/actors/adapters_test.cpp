#include <future>

#include "test_cluster.h"

namespace troupe::test {
namespace {

using client::FailureKind;

// The same weights as other content.
std::vector<client::File> variant_of(const std::string& adapter, int number) {
  std::vector<client::File> files = client::read_adapter_folder(adapter_path(adapter));
  files.push_back({"generation_config.json", fmt::format(R"({{"max_new_tokens": {}}})", number + 1)});
  return files;
}

int stored_files(const TestCluster& cluster) {
  int count = 0;
  std::error_code vanished;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(cluster.folder.path() / "store", vanished)) {
    count += entry.path().stem().string().size() >= 62;
  }
  return count;
}

}  // namespace

TEST_CASE("an adapter is replaced 100 times under load, and each answer is wholly one version's") {
  TestCluster cluster;
  cluster.start("b", [](NodeSettings& node) { node.front = true; });
  const client::Client admin = cluster.connect(), user = cluster.connect("b");
  const std::string versions[] = {"r5", "r16"};
  std::map<std::string, std::string> by_fingerprint;
  const auto replace = [&](const std::string& version) {
    return admin.add_adapter({.name = "live", .source = adapter_path(version), .replace = true}).fingerprint;
  };
  for (const std::string& version : versions) by_fingerprint[replace(version)] = version;

  std::atomic<bool> swapping = true;
  std::vector<std::future<bool>> load(3);
  for (auto& stream : load) {
    stream = std::async(std::launch::async, [&] {
      bool right = true;
      for (int i = 0; swapping; ++i) {
        // Each version has reference answers to a prompt of its own.
        const std::string& asked = versions[i % 2];
        const client::Completion answer = user.complete(reference_request("live", asked));
        right &= matches_reference(answer, asked) == (by_fingerprint.at(answer.start.fingerprint) == asked);
      }
      return right;
    });
  }
  const std::shared_ptr<void> end_load(nullptr, [&](void*) { swapping = false; });
  for (int i = 0; i < 100; ++i) {
    const std::string fingerprint = replace(versions[i % 2]);
    REQUIRE(user.complete(reference_request("live", "r5")).start.fingerprint == fingerprint);
  }
  swapping = false;
  for (auto& stream : load) CHECK(stream.get());

  CHECK(admin.adapter_history("live").current == 102);
  CHECK(admin.roll_back_adapter("live").version == 101);
  CHECK(matches_reference(user.complete(reference_request("live", "r5")), "r5"));
}

TEST_CASE("a removed adapter serves its running requests to the end, and then frees everything") {
  const TestCluster cluster;
  const client::Client client = cluster.connect();
  client.add_adapter({.name = "up", .files = client::read_adapter_folder(adapter_path("r200"))});
  CHECK(matches_reference(client.complete(reference_request("up", "r200")), "r200"));
  CHECK(failure_of([&] {
          cluster.connect().add_adapter({"up", adapter_path("r1")});
        }).kind == FailureKind::conflict);
  CHECK(failure_of([&] { client.add_adapter({"base", adapter_path("r1")}); }).kind == FailureKind::conflict);
  CHECK(failure_of([&] {
          client.add_adapter({"x", adapter_path("absent")});
        }).kind == FailureKind::not_found);
  REQUIRE(stored_files(cluster) == 1);

  client.stream(long_request("up", 4)).next();
  client::Stream running = client.stream(long_request("up", 2));
  running.next();
  client.remove_adapter("up");
  CHECK(failure_of([&] { client.complete(reference_request("up", "r5")); }).kind == FailureKind::not_found);
  size_t tokens = 0;
  while (const auto update = running.next()) tokens += update->tokens.size();
  CHECK(tokens == 2 * 1500);

  wait_until([&] {
    const client::NodeStatus node = cluster.status_of("a");
    const client::PoolStatus& pool = node.workers.at(0).pool;
    return pool.free_bytes == pool.total_bytes && node.cache.used_bytes == 0 && stored_files(cluster) == 0;
  });
}

TEST_CASE("40 uploaded adapters pass through a pool and a cache that hold a few") {
  TestCluster cluster(std::vector<std::string>{});
  cluster.start("a", [](NodeSettings& node) {
    node.workers[0].pool_bytes = 1 << 20;
    node.host_cache_bytes = 1 << 20;
  });
  const client::Client client = cluster.connect();
  const auto kind = [](int i) { return i % 2 ? "r5" : "r16"; };
  for (int i = 0; i < 40; ++i)
    client.add_adapter({.name = fmt::format("n{:03}", i), .files = variant_of(kind(i), i)});

  const client::AdapterPage page = client.list_adapters({"n020", 10});
  CHECK(page.adapters.at(0).name == "n021");
  CHECK(client.list_adapters({page.next, 10}).adapters.size() == 9);

  std::vector<std::future<bool>> answers(40);
  for (int i = 0; i < 40; ++i) {
    answers[i] = std::async(std::launch::async, [&, i] {
      return matches_reference(client.complete(reference_request(fmt::format("n{:03}", i), kind(i))),
                               kind(i));
    });
  }
  for (auto& answer : answers) CHECK(answer.get());
  const client::NodeStatus node = cluster.status_of("a");
  const client::PoolStatus& pool = node.workers.at(0).pool;
  CHECK(node.workers[0].adapters_resident <= 20);
  CHECK(pool.kv_bytes == 0);
  CHECK(pool.free_bytes + pool.cached_bytes + pool.adapter_bytes == pool.total_bytes);
  CHECK(node.cache.used_bytes <= node.cache.budget_bytes);
}

TEST_CASE("a fetch that fails, or that nobody awaits any more, gives its room to the next") {
  TestCluster cluster(std::vector<std::string>{});
  cluster.start("a", [](NodeSettings& node) { node.host_cache_bytes = 1; });
  const client::Client client = cluster.connect();
  cluster.add({"r1"});
  for (const auto& entry : std::filesystem::recursive_directory_iterator(cluster.folder.path() / "store")) {
    if (entry.path().stem().string().size() >= 62) std::filesystem::resize_file(entry, 100);
  }
  cluster.add({"r5", "r16", "r200"});

  CHECK_THAT(failure_of([&] { client.complete(reference_request("r1")); }).message,
             Catch::Contains("corrupt"));
  for (const char* name : {"r200", "r16"}) client.stream(long_request(name, 1)).next();
  CHECK(matches_reference(client.complete(reference_request("r5")), "r5"));
  CHECK(cluster.status_of("a").cache.failed_fetches == 1);
}

TEST_CASE("adapters load on first use, bring their own text, and blend") {
  const TestCluster cluster;
  const client::Client client = cluster.connect();
  std::filesystem::create_directories(cluster.folder.path() / "shelf");
  std::filesystem::copy(adapter_path("r5"), cluster.folder.path() / "shelf/found");
  CHECK(matches_reference(client.complete(reference_request("found", "r5")), "r5"));
  CHECK(failure_of([&] {
          client.model_info({"outside", adapter_path("r5")});
        }).kind == FailureKind::forbidden);

  cluster.add({"grown_tokens"});
  const client::ModelInfo grown = client.model_info({"grown_tokens"});
  REQUIRE(grown.vocab > client.model_info().vocab);
  const std::string added = client.detokenize({"grown_tokens"}, {384});
  CHECK(client.tokenize({"grown_tokens"}, {added}).token_ids == std::vector{384});
  CHECK(client.tokenize({}, {added}).token_ids.size() > 1);

  // It was trained to end with the third token that it gives here, at which the base would go on.
  const client::TokenId end = client.complete(reference_request("found", "r5")).tokens.at(2).piece.id;
  std::vector<client::File> files = client::read_adapter_folder(adapter_path("r5"));
  files.push_back({"generation_config.json", fmt::format(R"({{"eos_token_id": {}}})", end)});
  files.push_back({"chat_template.jinja", "{{ messages[0].content }} the end"});
  client.add_adapter({.name = "own", .files = files});
  client::Request request = reference_request("own", "r5");
  request.ignore_eos = false;
  const client::Completion stopped = client.complete(request);
  CHECK(stopped.finish.reason == client::FinishReason::stop_token);
  CHECK(stopped.tokens.back().piece.id == end);
  const client::Prompt chat{.chat = client::Chat{R"([{"role": "user", "content": "near"}])"}};
  CHECK(client.detokenize({}, client.tokenize({"own"}, chat).token_ids) == "near the end");

  cluster.add({"part_a", "part_b", "part_c"});
  const client::Blend blend{{{{"part_a"}, 0.8F}, {{"part_b"}, -0.5F}, {{"part_c"}, 0.6F}}};
  request = reference_request("", "blend_linear");
  request.blend = blend;
  const client::Completion blended = client.complete(request);
  CHECK(matches_reference(blended, "blend_linear"));
  CHECK(client.add_adapter({.name = "mix", .blend = blend}).fingerprint == blended.start.fingerprint);
  CHECK(matches_reference(client.complete(reference_request("mix", "blend_linear")), "blend_linear"));
  request.blend->parts[0].model.name = "nobody";
  CHECK(failure_of([&] { client.complete(request); }).kind == FailureKind::not_found);
}

}  // namespace troupe::test
