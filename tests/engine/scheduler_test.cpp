#include <catch2/catch.hpp>

#include "tests/engine/toy_device.h"

namespace troupe::test {
namespace {

using Catch::Contains;

constexpr kernels::StepLimits kLimits{.tokens = 64, .slices = 4, .samples = 8};

const ToyAnswer& answer_alone(ToyDevice& device, const EngineRequest& request) {
  device.scheduler().submit(request);
  REQUIRE(device.run_until_idle());
  return device.answers.at(request.id);
}

TEST_CASE("a prefix is shared only under the same adapter and salt") {
  ToyDevice device(64, kLimits, 2);
  device.adapters = {{"a", {}}, {"b", {}}, {"activated", {.activated = true}}};
  CHECK(answer_alone(device, toy_request(1, 50, 2, "a")).cached_tokens == 0);
  CHECK(answer_alone(device, toy_request(2, 50, 2, "a")).cached_tokens == 48);
  CHECK(answer_alone(device, toy_request(3, 50, 2, "b")).cached_tokens == 0);
  CHECK(answer_alone(device, toy_request(4, 50, 2)).cached_tokens == 0);

  EngineRequest request = toy_request(5, 50, 2, "a");
  SECTION("another salt") {
    request.cache_salt = "tenant";
    CHECK(answer_alone(device, request).cached_tokens == 0);
  }
  SECTION("aLoRA uses the base's pages before its start") {
    request.adapter = "activated";
    request.tokens[40] = kInvocation;
    CHECK(answer_alone(device, request).cached_tokens == 32);
  }
  SECTION("a cached prompt is still scored") {
    request.score_prompt = true;
    CHECK(answer_alone(device, request).tokens.size() == 51);
  }
  SECTION("a forgotten adapter leaves nothing") {
    device.scheduler().forget_adapter("a");
    device.scheduler().forget_adapter("b");
    CHECK(device.scheduler().stats().free_pages == 64 - 3);
    CHECK(answer_alone(device, request).cached_tokens == 0);
  }
}

TEST_CASE("a request runs once its adapter has landed, while the transfer still reads the pages") {
  ToyDevice device(16, kLimits, 2);
  device.adapters = {{"a", {.pages = 8}}, {"large", {.pages = 9}}};
  const EngineRequest request = toy_request(1, 5, 3, "a");
  device.scheduler().submit(request);
  device.scheduler().submit(toy_request(2, 5, 3, "large"));
  device.step();
  CHECK(device.scheduler().lend_pages("large", size_t{9} * 512).empty());
  device.advance_transfer("a");
  CHECK(device.scheduler().stats().adapter_pages == 8);
  CHECK_FALSE(device.scheduler().busy());

  SECTION("it lands") {
    device.advance_transfer("a");
    while (device.scheduler().busy()) device.step();
    CHECK(device.answers.at(1).tokens == device.expected(request).tokens);
  }
  SECTION("it fails, and the adapter is asked for again") {
    device.end_transfer("a");
    CHECK(device.scheduler().stats().adapter_pages == 0);
    device.step();
    CHECK(device.wanted.contains("a"));
  }
}

TEST_CASE("nobody waits for another's adapter") {
  ToyDevice device(64, kLimits, 2);
  device.adapters = {{"slow", {}}};
  device.scheduler().submit(toy_request(1, 10, 5, "slow"));
  device.step();
  if (GENERATE(false, true)) device.provide("slow");  // then it is its copy that never ends
  device.scheduler().submit(toy_request(2, 10, 5));
  for (int step = 0; step < 8; ++step) device.step();
  CHECK(device.answers[2].finish == FinishReason::length);
  CHECK(device.answers[1].tokens.empty());
}

TEST_CASE("a waiting request's adapter is in the pool before its turn") {
  ToyDevice device(64, {.tokens = 64, .slices = 1, .samples = 1}, 2);
  device.adapters = {{"next", {4}}};
  device.scheduler().submit(toy_request(1, 10, 50));
  device.scheduler().submit(toy_request(2, 10, 5, "next"));
  for (int step = 0; step < 4; ++step) device.step_eagerly();
  CHECK(device.scheduler().stats().waiting == 1);
  CHECK(device.scheduler().stats().adapter_pages == 4);
}

TEST_CASE("a stream goes on while a long prompt is computed in chunks") {
  ToyDevice device(64, kLimits, 1);
  device.scheduler().submit(toy_request(1, 4, 100));
  device.scheduler().submit(toy_request(2, 600, 1));
  for (int step = 0; step < 9; ++step) device.step();
  CHECK(device.answers[1].tokens.size() == 9);
  CHECK(device.answers[2].tokens.empty());
  device.step();
  CHECK(device.answers[2].tokens.size() == 1);
}

TEST_CASE("a full pool preempts the youngest, who goes on later") {
  ToyDevice device(8, kLimits, GENERATE(1, 2));
  const std::array requests = {toy_request(1, 10, 100), toy_request(2, 11, 100)};
  for (const EngineRequest& request : requests) device.scheduler().submit(request);
  while (device.answers[1].finish == FinishReason::none) device.step();
  CHECK(device.answers[2].tokens.size() < 100);
  REQUIRE(device.run_until_idle());
  CHECK(device.scheduler().stats().preemptions > 0);
  for (const EngineRequest& request : requests)
    CHECK(device.answers[request.id].tokens == device.expected(request).tokens);
}

TEST_CASE("a second tenant gets its share of a full batch at once") {
  ToyDevice device(256, kLimits, 2);
  for (RequestId id = 1; id <= 50; ++id) device.scheduler().submit(toy_request(id, 4, 500));
  for (int step = 0; step < 5; ++step) device.step();
  for (RequestId id = 100; id < 110; ++id) {
    EngineRequest request = toy_request(id, 4, 500);
    request.tenant = "second";
    device.scheduler().submit(request);
  }
  for (int step = 0; step < 20; ++step) device.step();
  CHECK(device.answers[100].first_step < 12);
  CHECK(!device.answers[101].tokens.empty());
  CHECK(device.answers[102].tokens.empty());
  CHECK(device.scheduler().stats().preemptions == 2);
}

TEST_CASE("what can't be served is refused with its cause") {
  ToyDevice device(8, kLimits, 2);
  device.adapters = {{"large", {6}}, {"small", {}}};
  CHECK_THAT(answer_alone(device, toy_request(1, 128, 1)).error, Contains("too long") && Contains("128"));
  CHECK_THAT(answer_alone(device, toy_request(2, 0, 1)).error, Contains("empty"));
  CHECK_THAT(answer_alone(device, toy_request(3, 20, 20, "large")).error, Contains("can't fit"));

  EngineRequest request = toy_request(4, 4, 4, GENERATE("", "small"));
  SECTION("a token id past the vocabulary") {
    request.tokens[2] = kToyVocab;
    CHECK_THAT(answer_alone(device, request).error, Contains("token id 12"));
  }
  SECTION("a temperature that is no number") {
    request.sampling.temperature = std::numeric_limits<float>::quiet_NaN();
    CHECK_THAT(answer_alone(device, request).error, Contains("temperature"));
  }
  CHECK(device.scheduler().stats().kv_pages == 0);
}

TEST_CASE("a request with no length of its own ends where the pool does") {
  ToyDevice device(8, kLimits, 2);
  device.adapters = {{"large", {6}}};
  const ToyAnswer& answer =
      answer_alone(device, toy_request(1, 20, std::numeric_limits<int>::max(), "large"));
  CHECK(answer.finish == FinishReason::length);
  CHECK(answer.tokens.size() == 13);
}

}  // namespace
}  // namespace troupe::test
