#include <catch2/catch.hpp>

#include "runtime/model/architecture.h"
#include "tests/engine/toy_device.h"
#include "tests/support/files.h"

namespace troupe::test {
namespace {

TEST_CASE("with Gemma-3-1B's layers, 32,000 tokens take under a third of what whole pages would") {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912,
      "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512,
      "max_position_embeddings": 32768})");
  const Architecture model = read_architecture(folder.path());
  // A GPU's steps, two of which are in flight.
  ToyDevice device(20000, {.tokens = 2048, .slices = 4, .samples = 4}, 2, 0, model.cache_windows);
  device.scheduler().submit(toy_request(1, 31990, 10));
  int peak = 0;
  while (device.scheduler().busy()) {
    device.step_eagerly();
    peak = std::max(peak, device.scheduler().stats().kv_pages);
  }
  CHECK(device.answers[1].tokens.size() == 10);
  const double share = 1.0 * peak * model.shape.page_layers / (pages_for(32000) * model.shape.layers);
  CHECK(share == Approx(0.288).margin(0.002));
}

TEST_CASE("a chat's next turn reuses the last, though most of its windows' pages are gone") {
  ToyDevice device(70, {.tokens = 16, .slices = 2, .samples = 2}, 2, 0, {0, 20, 20});
  EngineRequest request = toy_request(1, 800, 1);
  device.scheduler().submit(request);
  REQUIRE(device.run_until_idle());
  request.id = 2;
  request.tokens.insert(request.tokens.end(), 20, 9);
  request.prompt_length = 820;
  device.scheduler().submit(request);
  REQUIRE(device.run_until_idle());
  CHECK(device.answers[2].cached_tokens == 800);
  CHECK(device.answers[2].logprobs == device.expected(request).logprobs);
}

TEST_CASE("if all layers have a window, a sequence may be longer than the pool") {
  ToyDevice device(8, {.tokens = 16, .slices = 2, .samples = 2}, 2, 0, {30});
  const EngineRequest request = toy_request(1, 500, 40);
  device.scheduler().submit(request);
  REQUIRE(device.run_until_idle());
  CHECK(device.answers[1].tokens == device.expected(request).tokens);
  CHECK(device.answers[1].tokens.size() == 40);
}

}  // namespace
}  // namespace troupe::test
