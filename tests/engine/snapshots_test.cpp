#include <catch2/catch.hpp>

#include "tests/engine/toy_device.h"

namespace troupe::test {
namespace {

constexpr int kStatePages = 5;

// Returns how many of its tokens were cached.
int serve(ToyDevice& device, RequestId id, std::vector<TokenId> prompt, int new_tokens) {
  EngineRequest request = toy_request(id, static_cast<int>(prompt.size()), new_tokens);
  request.tokens = std::move(prompt);
  device.scheduler().submit(request);
  REQUIRE(device.run_until_idle());
  CHECK(device.answers[id].logprobs == device.expected(request).logprobs);
  return device.answers[id].cached_tokens;
}

std::vector<TokenId> joined(std::vector<TokenId> tokens, int count, TokenId more) {
  tokens.insert(tokens.end(), count, more);
  return tokens;
}

TEST_CASE("a recurrent model's next turn reuses the last") {
  ToyDevice device(200, {.tokens = 40, .slices = 2, .samples = 2}, GENERATE(1, 2), 0, {0}, kStatePages);
  std::vector<TokenId> chat(130, 1);
  REQUIRE(serve(device, 1, chat, 100) == 0);
  // Its KV, and of fourteen states that it passed only two.
  CHECK(device.scheduler().stats().cached_pages == 14 + 2 * kStatePages);

  SECTION("with the whole answer") {
    for (const auto& [position, token] : device.answers[1].tokens) chat.push_back(token);
    CHECK(serve(device, 2, joined(chat, 20, 2), 5) == 224);
  }
  SECTION("with the thinking cut out, from the prompt's last tokens on") {
    chat.resize(126);
    CHECK(serve(device, 2, joined(chat, 60, 2), 5) == 112);
  }
}

TEST_CASE("a recurrent model keeps a snapshot where two prompts part, for the third") {
  ToyDevice device(200, {.tokens = 40, .slices = 2, .samples = 2}, 2, 0, {0}, kStatePages);
  const std::vector<TokenId> system(100, 1);
  CHECK(serve(device, 1, joined(system, 50, 2), 3) == 0);
  CHECK(serve(device, 2, joined(system, 50, 3), 3) == 0);
  CHECK(serve(device, 3, joined(system, 50, 4), 3) == 96);
}

}  // namespace
}  // namespace troupe::test
