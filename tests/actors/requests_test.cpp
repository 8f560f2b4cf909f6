#include <future>

#include "actors/front/transcript.h"
#include "test_cluster.h"

namespace troupe::test {

using client::FailureKind;

TEST_CASE("a client's requests for different adapters share a batch and equal PEFT") {
  const TestCluster cluster;
  const std::vector<std::string> adapters{"r1", "r5", "r16", "r200", "dora"};
  cluster.add(adapters);
  const client::Client client = cluster.connect();

  const client::Stream company = client.stream(long_request("base", 8));
  std::map<std::string, std::future<client::Completion>> answers;
  for (const std::string& name : adapters) {
    answers[name] = std::async(std::launch::async, [&] { return client.complete(reference_request(name)); });
  }
  for (auto& [name, future] : answers) {
    const client::Completion answer = future.get();
    CHECK(matches_reference(answer, name));
    CHECK_FALSE(matches_reference(client.complete(reference_request("base", name)), name));
    CHECK(answer.start.fingerprint == client.model_info({name}).fingerprint);
  }
  const client::NodeStatus node = cluster.status_of("a");
  CHECK(node.workers.at(0).most_adapters_in_step > 1);
  CHECK(node.workers.at(0).adapters.size() == adapters.size());
  CHECK(node.cache.store_fetches == adapters.size());
  CHECK(node.cache.bytes_fetched > node.cache.used_bytes / 2);
  CHECK_FALSE(node.cache.transport.empty());
}

TEST_CASE("requests stop, score, repeat and cancel as asked, and bad ones are refused by field") {
  const TestCluster cluster;
  const client::Client client = cluster.connect();
  client::Request request = reference_request("base");
  request.max_tokens = 40;
  const client::Completion whole = client.complete(request);
  REQUIRE(whole.finish.reason == client::FinishReason::length);

  client::Request stopping = request;
  stopping.stop_token_ids = {whole.tokens[5].piece.id};
  CHECK(client.complete(stopping).finish.reason == client::FinishReason::stop_token);

  client::Request scoring{.prompt = {.token_ids = std::vector<client::TokenId>(1500, 77)},
                          .max_tokens = 0,
                          .top_logprobs = 3,
                          .score_prompt = true};
  const client::Completion scored = client.complete(scoring);
  REQUIRE(scored.prompt.size() == 1500);
  CHECK(scored.tokens.empty());
  CHECK(scored.prompt.back().top.size() == 3);
  CHECK(scored.prompt.back().piece.logprob < 0);
  CHECK(client.complete(request).finish.cached_tokens >= 32);

  client::Request several = long_request("", 3);
  several.max_tokens = 12;
  std::map<int, std::vector<client::TokenId>> choices;
  int lasts = 0;
  for (client::Stream stream = client.stream(several); auto update = stream.next();) {
    for (const client::Token& token : update->tokens) choices[update->choice].push_back(token.piece.id);
    lasts += update->last;
  }
  CHECK(lasts == 1);
  CHECK(choices.at(2).size() == 12);
  CHECK(choices.at(0) != choices.at(1));

  const auto refusal = [&](const std::function<void(client::Request&)>& edit) {
    client::Request bad = request;
    edit(bad);
    const client::Failure failure = failure_of([&] { client.complete(bad); });
    CHECK(failure.kind == (failure.field == "model" ? FailureKind::not_found : FailureKind::invalid));
    return failure.field;
  };
  CHECK(refusal([](auto& bad) { bad.model.name = "nobody"; }) == "model");
  CHECK(refusal([](auto& bad) { bad.prompt = {.token_ids = {1, 384}}; }) == "prompt");
  CHECK(refusal([](auto& bad) { bad.prompt = {.token_ids = std::vector<client::TokenId>(2049, 5)}; }) ==
        "prompt");
  CHECK(refusal([](auto& bad) { bad.prompt = {}; }) == "prompt");
  CHECK(refusal([](auto& bad) { bad.prompt = {.chat = client::Chat{"[{"}}; }) == "messages");
  CHECK(refusal([](auto& bad) { bad.max_tokens = 2048; }) == "max_tokens");
  CHECK(refusal([](auto& bad) { bad.sampling.top_p = 2; }) == "top_p");
  CHECK(refusal([](auto& bad) { bad.stop = {""}; }) == "stop");
  several.prompt = {.token_ids = std::vector<client::TokenId>(2000, 5)};
  several.score_prompt = true;
  several.top_logprobs = 20;
  several.n = 128;
  CHECK(failure_of([&] { client.stream(several).next(); }).field == "logprobs");

  const client::Tokenized tokens = client.tokenize({}, {"the old market"});
  CHECK(client.detokenize({}, tokens.token_ids) == "the old market");

  // By the stream's end, and by the client's.
  client.stream(long_request("", 16)).next();
  cluster.connect().generate(long_request("", 16), [](const client::Update&) {});
  wait_until([&] {
    const client::WorkerStatus worker = cluster.status_of("a").workers.at(0);
    return cluster.status_of("head").open_requests == 0 && worker.running + worker.waiting == 0 &&
           worker.pool.kv_bytes == 0;
  });
  CHECK(cluster.status_of("a").workers.at(0).generated_tokens < 16 * 1500);
}

TEST_CASE("a front with 4,096 waiting refuses the next, but not another tenant's") {
  TestCluster cluster(std::vector<std::string>{});
  const client::Client client = cluster.connect();
  std::vector<client::Stream> waiting;
  for (int i = 0; i < 32; ++i) waiting.emplace_back(client.stream(long_request("", 128))).next();
  client::Request request = reference_request("base");
  CHECK(failure_of([&] { client.complete(request); }).kind == FailureKind::overloaded);
  request.tenant = "other";
  client::Stream other = client.stream(request);
  CHECK(other.next().value_or(client::Update{}).start);
  waiting.clear();
  wait_until([&] { return cluster.status_of("head").open_requests == 1; });
  cluster.start("a");
  CHECK(matches_reference(client.complete(reference_request("base")), "base"));
}

TEST_CASE("a transcript takes only the next position, and holds stop text back across attempts") {
  const auto text =
      std::make_shared<const ModelText>(read_text_files(source_path("tests/data/models/llama")));
  const std::vector<client::TokenId> answer = text->encode(" came into the town at night", false);
  const client::Request request{.sampling = {.seed = 5}, .max_tokens = 20, .stop = {"the town a"}};
  Transcript transcript(
      std::make_shared<Prepared>(prepare(request, {.prompt = {7, 8, 9}}, {.vocab = 384}, text, 100)), 0);
  std::string delivered;
  const auto feed = [&](int index) {
    const bool taken = transcript.accept({.tokens = {{3 + index, answer.at(index)}}});
    for (const client::Update& update : transcript.take_updates()) {
      for (const client::Token& token : update.tokens) delivered += token.delta;
    }
    return taken;
  };
  for (int i = 0; i < 4; ++i) REQUIRE(feed(i));
  CHECK(delivered == " came into ");
  CHECK_FALSE(feed(3));
  CHECK_FALSE(feed(5));

  const wire::Job rest = transcript.resume();
  CHECK(rest.tokens.size() == 7);
  CHECK(rest.prompt_length == 3);
  CHECK(rest.max_new_tokens == 16);
  CHECK(rest.sampling.seed == 5U);
  REQUIRE(feed(4));
  CHECK(transcript.finished());
  CHECK(delivered == " came into ");
}

}  // namespace troupe::test
