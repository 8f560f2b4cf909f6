#include "runtime/engine/memory_plan.h"

#include <catch2/catch.hpp>

#include "tests/support/files.h"

namespace troupe::test {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
constexpr kernels::MemoryInfo kCard{80 * kGiB, 80 * kGiB};

Architecture llama_70b(Quantisation quantisation = Quantisation::none) {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
      "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
      "max_position_embeddings": 8192})");
  return read_architecture(folder.path(), quantisation);
}

TEST_CASE("a model that can't fit is refused with the figures and the settings that would") {
  using Catch::Contains;
  CHECK_THROWS_WITH(
      plan_memory(llama_70b(), {.device = "cuda:0"}, kCard),
      Contains("weights 131.4 GiB") && Contains("`tensor_parallel: 2`") && Contains("`quantization: nf4`"));
  CHECK_THROWS_WITH(
      plan_memory(llama_70b(Quantisation::nf4), {.device = "cuda:0", .pool_bytes = 60 * kGiB}, kCard),
      Contains("a pool of 60.0 GiB") && Contains("would fit with a `pool` of"));
}

TEST_CASE("a plan fills the device, less a margin") {
  const MemoryPlan plan = plan_memory(llama_70b(), {.device = "cuda:0", .shard = {3, 4}}, kCard);
  constexpr double kParameters = 70.5537e9;
  CHECK(plan.weight_bytes == Approx(2 * kParameters / 4).epsilon(0.001));
  CHECK(plan.page_bytes == 16 * 80 * 2 * 2 * 128 * 2);
  CHECK(plan.total_bytes() == Approx(0.98 * kCard.total_bytes).epsilon(0.001));
  CHECK(plan.max_context == 8192);
}

TEST_CASE("a count of shards that the model can't take is named") {
  Architecture model = llama_70b();
  CHECK_THROWS_WITH(shard_model(model, {0, 3}), Catch::Contains("2, 4 or 8"));
  model.shape.heads = 14;
  model.shape.kv_heads = 2;
  CHECK_THROWS_WITH(shard_model(model, {0, 4}),
                    Catch::Contains("14 attention heads; this model can take 1, 2"));
}

}  // namespace
}  // namespace troupe::test
