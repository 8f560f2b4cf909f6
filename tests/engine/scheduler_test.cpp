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

EngineRequest request_of(std::string tenant, RequestId id, int prompt_length, int new_tokens) {
  EngineRequest request = toy_request(id, prompt_length, new_tokens);
  request.tenant = std::move(tenant);
  request.cache_salt = std::to_string(id);
  return request;
}

// The steps from its arrival to its first token.
int steps_to_first_token(ToyDevice& device, const EngineRequest& request) {
  device.scheduler().submit(request);
  int steps = 0;
  for (; device.answers[request.id].tokens.empty() && steps < 1000; ++steps) device.step_eagerly();
  return steps;
}

TEST_CASE("a short prompt has its turn beside another tenant's long ones, whatever it has open") {
  ToyDevice device(1024, {.tokens = 64, .slices = 8, .samples = 8}, GENERATE(1, 2));
  for (RequestId id : {1, 2}) device.scheduler().submit(request_of("light", id, 4, 900));
  for (int step = 0; step < 300; ++step) device.step();
  for (RequestId id = 10; id < 30; ++id) device.scheduler().submit(request_of("heavy", id, 2000, 1));
  for (RequestId id = 100; id < 110; ++id) {
    for (int step = 0; step < 7; ++step) device.step();
    CHECK(steps_to_first_token(device, request_of("light", id, 5, 1)) <= 3);
  }
}

TEST_CASE("a tenant that fills the pool gives pages up to another") {
  ToyDevice device(64, {.tokens = 64, .slices = 16, .samples = 16}, GENERATE(1, 2));
  for (RequestId id = 1; id <= 12; ++id) device.scheduler().submit(request_of("heavy", id, 200, 300));
  for (int step = 0; step < 20; ++step) device.step();
  const EngineRequest light = request_of("light", 100, 130, 100);
  CHECK(steps_to_first_token(device, light) <= 12);
  // Nor is it the one to give way as they all grow, though it is the youngest.
  for (int step = 0; step < 115; ++step) device.step();
  CHECK(device.answers[100].tokens == device.expected(light).tokens);
}

TEST_CASE("a tenant that waits for its own pages holds up no other") {
  ToyDevice device(200, {.tokens = 64, .slices = 16, .samples = 16}, GENERATE(1, 2));
  for (RequestId id = 1; id <= 2; ++id) device.scheduler().submit(request_of("heavy", id, 1600, 300));
  for (RequestId id = 3; id <= 4; ++id) device.scheduler().submit(request_of("light", id, 5, 300));
  for (int step = 0; step < 200; ++step) device.step();
  REQUIRE(device.answers[2].tokens.empty());
  CHECK(steps_to_first_token(device, request_of("light", 100, 5, 5)) <= 4);
}

TEST_CASE("a cold adapter is fetched beside another tenant's many, however short their prompts") {
  ToyDevice device(200, {.tokens = 256, .slices = 16, .samples = 16}, 1);
  EngineRequest request = request_of("heavy", 0, 3, 1);
  for (request.id = 1; request.id <= 600; ++request.id) {
    device.adapters[request.adapter = std::to_string(request.id)] = {};
    device.scheduler().submit(request);
  }
  request = request_of("light", 1000, 200, 1);
  device.adapters[request.adapter = "light's"] = {};
  device.scheduler().submit(request);
  device.scheduler().schedule();
  CHECK(std::ranges::count(device.scheduler().take_events().wanted_adapters, "light's") == 1);
}

TEST_CASE("busy tenants get tokens by their weights, whatever their requests' shapes") {
  using Shape = std::pair<int, int>;
  const auto [light, heavy] =
      GENERATE(std::pair(Shape{8, 40}, Shape{8, 40}), std::pair(Shape{300, 1}, Shape{20, 1}),
               std::pair(Shape{100, 30}, Shape{4, 10}));
  ToyDevice device(512, {.tokens = 64, .slices = 8, .samples = 8}, 2);
  // Odd ids are the one tenant's, and even ids the other's.
  for (RequestId id = 1; id <= 3000; ++id) {
    const auto [prompt, answer] = id % 2 ? light : heavy;
    EngineRequest request = request_of(id % 2 ? "light" : "heavy", id, prompt, answer);
    request.tenant_weight = id % 2 ? 1 : 3;
    device.scheduler().submit(request);
  }
  for (int step = 0; step < 500; ++step) device.step();
  std::array<double, 2> work{};
  for (const auto& [id, answer] : device.answers) {
    if (!answer.tokens.empty()) work.at(id % 2) += answer.tokens.back().first;
  }
  CHECK(work[0] / work[1] == Approx(3).epsilon(0.1));
}

TEST_CASE("priority orders a tenant's own requests, and wins nothing from others") {
  ToyDevice device(256, kLimits, 1);
  for (RequestId id = 1; id <= 20; ++id)
    device.scheduler().submit(request_of(id % 2 ? "one" : "other", id, 4, 100));
  for (int step = 0; step < 5; ++step) device.step();
  for (RequestId id = 100; id < 110; ++id) {
    EngineRequest urgent = request_of("other", id, 4, 100);
    urgent.priority = -1;
    device.scheduler().submit(urgent);
  }
  for (int step = 0; step < 20; ++step) device.step();
  CHECK(device.answers[100].tokens.size() > 10);
  for (RequestId id : {1, 3}) CHECK(device.answers[id].tokens.size() >= 24);
  CHECK(device.answers[102].tokens.empty());
}

TEST_CASE("a tenant that is owed no place hides none that is") {
  ToyDevice device(512, {.tokens = 64, .slices = 8, .samples = 8}, 1);
  const auto weighing = [](float weight, EngineRequest request) {
    request.tenant_weight = weight;
    return request;
  };
  for (RequestId id = 1; id <= 8; ++id)
    device.scheduler().submit(weighing(10, request_of("full", id, 4, 500)));
  for (int step = 0; step < 5; ++step) device.step();
  device.scheduler().submit(request_of("slight", 50, 5, 5));
  CHECK(steps_to_first_token(device, weighing(10, request_of("owed", 100, 200, 5))) <= 8);
}

TEST_CASE("an urgent request doesn't take the pages that another tenant waits for") {
  ToyDevice device(200, {.tokens = 256, .slices = 16, .samples = 16}, 1);
  device.scheduler().submit(request_of("b", 1, 960, 60));
  device.scheduler().submit(request_of("b", 2, 2, 60));
  for (int step = 0; step < 8; ++step) device.step();
  device.scheduler().submit(request_of("a", 3, 2560, 1));
  EngineRequest urgent = request_of("b", 4, 2080, 300);
  urgent.priority = -1;
  device.scheduler().submit(urgent);
  for (int step = 0; step < 500 && device.answers[3].tokens.empty(); ++step) device.step();
  CHECK(device.answers[3].tokens.size() == 1);
  CHECK(device.answers[4].tokens.empty());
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
