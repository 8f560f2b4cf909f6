// The engine against transformers and PEFT, on the device in TROUPE_TEST_DEVICE.
//
// transformers has no class for Qwen 1 ("qwen") or InternLM2. Their answers are those of a Qwen2 and a Llama
// whose weights and adapters were converted by tests/reference/converted_families.py.

#include <catch2/catch.hpp>
#include <set>

#include "runtime/common/files.h"
#include "tests/peft/harness/comparison.h"
#include "tests/peft/masks.h"
#include "tests/support/files.h"
#include "tests/support/sites.h"

namespace troupe::test {
namespace {

Verdict require_equal(Comparison& comparison, bool score_prompts = true) {
  Verdict verdict = comparison.run(score_prompts);
  CHECK(verdict.differences == "");  // NOLINT(readability-container-size-empty): a failure prints them
  CHECK(verdict.logprobs > 0);
  const EngineStats stats = comparison.engine().stats();
  CHECK(stats.kv_pages == 0);
  CHECK(stats.free_pages + stats.cached_pages + stats.adapter_pages == stats.total_pages);
  return verdict;
}

TEST_CASE("every model and adapter answers as PEFT does, all in flight together") {
  ComparisonSetup setup{.model = GENERATE(from_range(reference_models()))};
  // A budget of 23 tokens cuts prompts into chunks that end in the middle of pages.
  std::tie(setup.options.step_tokens, setup.options.pipeline_depth) =
      GENERATE(std::pair(512, 1), std::pair(23, 2));
  CAPTURE(setup.model, setup.options.step_tokens, setup.options.pipeline_depth);
  Comparison comparison(setup);

  require_equal(comparison);
  for (const auto& [adapter, cached] : require_equal(comparison, false).cached_tokens) {
    CAPTURE(adapter);
    CHECK(cached >= 3 * kernels::kPageTokens);
  }
  if (setup.options.step_tokens == 512) {
    CHECK(comparison.engine().stats().most_adapters_in_step == std::ssize(comparison.answers()));
  }
  require_equal(comparison);  // a cached prompt is scored too
}

TEST_CASE("the base and ranks 1, 5, 16 and 200 share a step, with no prefix cache") {
  ComparisonSetup setup{.model = GENERATE("llama", "qwen2"), .adapters = {kBase, "r1", "r5", "r16", "r200"}};
  setup.options.prefix_cache = false;
  setup.options.pipeline_depth = GENERATE(1, 2);
  Comparison comparison(setup);
  require_equal(comparison);
  require_equal(comparison, false);  // now that every adapter is in the pool
  CHECK(comparison.engine().stats().most_adapters_in_step == 5);
}

TEST_CASE("a tied Qwen2 with both tables saved at rank 32 is served beside the base and two plain adapters") {
  Comparison comparison({.model = "qwen2", .adapters = {kBase, "saved_both", "r5", "r16"}});
  require_equal(comparison);
  require_equal(comparison, false);  // now that every adapter is in the pool
  CHECK(comparison.engine().stats().most_adapters_in_step == 4);
}

TEST_CASE("a config.json of transformers 4 gives the same answers") {
  int compared = 0;
  for (const std::string& model : reference_models()) {
    const auto old_config = model_folder(model) / "config.v4.json";
    if (model_folder(model).filename() != model || !exists(old_config)) continue;
    CAPTURE(model);
    const TempFolder folder;
    folder.write("config.json", read_file(old_config, 1 << 20));
    Comparison comparison(
        {.model = model, .adapters = {kBase}, .architecture = read_architecture(folder.path())});
    require_equal(comparison);
    ++compared;
  }
  CHECK(compared >= 10);
}

TEST_CASE("200 adapters go through a pool that holds 10") {
  ComparisonSetup setup{.model = "llama", .adapters = {"r5", "alora", "patterns", "dora"}, .copies = 50};
  constexpr int kPagesEach = 3;  // the smallest of these packs
  setup.options.pool_bytes =
      10 * kPagesEach * Comparison({"llama", {kBase}}).engine().device().plan().page_bytes;
  setup.options.pipeline_depth = 2;
  Comparison comparison(setup);
  require_equal(comparison, false);
  const EngineStats stats = comparison.engine().stats();
  CHECK(stats.adapters_resident <= 10);
  CHECK(stats.adapter_misses >= 200);
}

TEST_CASE("recurrent layers and experts go on as before after a preemption") {
  ComparisonSetup setup{.model = "qwen3_next", .adapters = {kBase}};
  setup.options.pipeline_depth = GENERATE(1, 2);
  setup.options.prefix_cache = GENERATE(true, false);
  Comparison roomy(setup);
  std::vector<EngineRequest> requests;
  for (TokenId token = 10; token < 13; ++token)
    requests.push_back(
        {.tokens = {token}, .max_new_tokens = 120, .adapter = kBase, .allowed_tokens = {token}});
  const std::vector<Reply> wanted = roomy.serve(requests);

  // Three states, but not all of their KV.
  const MemoryPlan& plan = roomy.engine().device().plan();
  setup.options.pool_bytes = 3 * plan.state_bytes() + 12 * plan.page_bytes;
  Comparison tight(setup);
  const std::vector<Reply> replies = tight.serve(requests);
  CHECK(tight.engine().stats().preemptions > 0);
  for (size_t i = 0; i < replies.size(); ++i) {
    REQUIRE(replies[i].tokens.size() == 120);
    CHECK(replies[i].tokens.back().logprob ==
          Approx(wanted[i].tokens.back().logprob).margin(roomy.answers().at(kBase).tolerance));
  }
}

// Decoding splits so many keys into chunks, which scoring a prompt doesn't. A near tie in routing may fall
// either way, so the median counts.
TEST_CASE("a long answer is scored alike when it comes back as a prompt", "[long]") {
  ComparisonSetup setup{.model = GENERATE("gpt_oss", "gemma4", "gemma4_text", "qwen3_5"),
                        .adapters = {kBase}};
  setup.options.max_context = 512;
  setup.options.prefix_cache = false;
  Comparison comparison(setup);
  constexpr int kAnswer = 24;
  EngineRequest request{.max_new_tokens = kAnswer, .adapter = kBase, .sampling = {.temperature = 2}};
  for (int i = 0; i < 290; ++i) request.tokens.push_back(i * i % 383);
  const std::vector<ScoredToken> decoded = comparison.serve({request})[0].tokens;
  REQUIRE(decoded.size() == kAnswer);
  for (const ScoredToken& token : decoded) request.tokens.push_back(token.token);
  request.max_new_tokens = 0;
  request.score_prompt = true;
  const std::vector<ScoredToken> scored = comparison.serve({request})[0].tokens;

  std::vector<float> errors(kAnswer);
  for (int i = 0; i < kAnswer; ++i)
    errors[i] = std::abs(decoded[i].logprob - scored.at(decoded[i].position - 1).logprob);
  std::ranges::sort(errors);
  CAPTURE(setup.model);
  CHECK(errors[kAnswer / 2] < comparison.answers().at(kBase).noise);
}

TEST_CASE("aLoRA reuses the base's prefix up to its invocation") {
  Comparison comparison({.model = "llama", .adapters = {kBase, "alora", "r5"}});
  comparison.serve({{.tokens = comparison.answers().at(kBase).cases[0].prompt, .max_new_tokens = 1}});
  const Verdict verdict = require_equal(comparison, false);
  CHECK(verdict.cached_tokens.at("alora") == 2 * kernels::kPageTokens);  // the opening that all prompts share
  CHECK(verdict.cached_tokens.at("r5") == 0);
}

TEST_CASE("requests sample from their own adapter's vocabulary, and no other") {
  Comparison comparison({.model = "qwen3", .adapters = {kBase, "grown", "shrunk"}});
  constexpr int kRequestsEach = 16;
  std::vector<EngineRequest> requests;
  for (uint64_t seed = 0; seed < kRequestsEach; ++seed) {
    for (const auto& [adapter, expected] : comparison.answers()) {
      requests.push_back({.tokens = {expected.vocab - 1},
                          .max_new_tokens = 100,
                          .adapter = adapter,
                          .sampling = {.temperature = 100, .seed = seed}});
    }
  }
  const std::vector<Reply> replies = comparison.serve(requests);
  std::map<std::string, std::set<TokenId>> sampled;
  for (size_t i = 0; i < replies.size(); ++i) {
    for (const ScoredToken& token : replies[i].tokens) sampled[requests[i].adapter].insert(token.token);
  }
  // 1,600 nearly even draws reach the last three ids, but for a chance of 1 in 100,000.
  for (const auto& [adapter, expected] : comparison.answers()) {
    CAPTURE(adapter);
    REQUIRE(!sampled[adapter].empty());
    CHECK(*sampled[adapter].rbegin() < expected.vocab);
    CHECK(*sampled[adapter].rbegin() >= expected.vocab - 3);
  }
  const TokenId added = comparison.answers().at("grown").vocab - 1;
  CHECK(comparison.serve({{.tokens = {added}, .max_new_tokens = 1, .adapter = kBase}})[0].error);
}

TEST_CASE("each request of a batch chooses among its own allowed tokens", "[masks]") {
  // A recurrent state must not count twice a token whose mask came late.
  ComparisonSetup setup = GENERATE(ComparisonSetup{.model = "qwen3", .adapters = {kBase, "grown", "shrunk"}},
                                   ComparisonSetup{.model = "qwen3_5_text", .adapters = {kBase}});
  setup.options.pipeline_depth = GENERATE(1, 2);
  check_masks(setup);
}

// FP8 has four bits fewer than bf16.
void check_near_answers(Comparison& comparison) {
  for (const auto& [adapter, expected] : comparison.answers()) {
    const ExpectedCase& wanted = expected.cases.front();
    const Reply reply = comparison.serve(
        {{.tokens = wanted.prompt, .max_new_tokens = 0, .adapter = adapter, .score_prompt = true}})[0];
    double error = 0;
    for (size_t i = 0; i < wanted.prompt_logprobs.size(); ++i)
      error += std::abs(reply.tokens.at(i).logprob - wanted.prompt_logprobs[i]);
    CHECK(error / wanted.prompt_logprobs.size() < 16 * expected.noise);
  }
}

TEST_CASE("recurrent layers and experts in FP8 stay near their answers in bf16", "[long]") {
  const std::string model = GENERATE("qwen3_5", "gpt_oss");
  Comparison comparison(
      {.model = model, .architecture = read_architecture(model_folder(model), Quantisation::fp8)});
  check_near_answers(comparison);
}

TEST_CASE("a cache in FP8 stays near the answers in bf16, in half the room", "[long]") {
  ComparisonSetup setup{.model = GENERATE("llama_modelopt_fp8", "gemma4_text", "qwen3_5_text")};
  CAPTURE(setup.model);
  const size_t plain_page_bytes = Comparison({setup.model, {kBase}}).engine().device().plan().page_bytes;
  setup.options.kv_type = kernels::KvType::fp8;
  Comparison comparison(setup);
  CHECK(2 * comparison.engine().device().plan().page_bytes == plain_page_bytes);
  check_near_answers(comparison);
}

TEST_CASE("NF4 dequantises to the very values of bitsandbytes") {
  const auto [name, prefix] = GENERATE(
      table<std::string, std::string>({{"llama_nf4", "checkpoint."}, {"llama_nf4_at_load", "at_load."}}));
  const std::string path = "model.layers.0.self_attn.q_proj";
  const MappedFile file(model_folder("llama_nf4") / "dequantised.safetensors");
  const TensorView tensor =
      parse_safetensors(file.bytes(), "the sample").tensors.at(prefix + path + ".weight");
  std::vector<kernels::Bf16> wanted(tensor.elements());
  tensor.read(0, wanted);

  const Architecture model = model_architecture(name);
  std::vector<kernels::Bf16> got(wanted.size());
  open_checkpoint(model_folder(name), model)->read_rows(model.modules[site_at(model, path)], 0, got);
  CAPTURE(name);
  CHECK((got == wanted));
}

TEST_CASE("the comparison fails when the model is slightly wrong") {
  Architecture wrong = read_architecture(model_folder("llama"));
  wrong.attention_scale *= 1.05F;
  CHECK_THAT(Comparison({.model = "llama", .adapters = {kBase}, .architecture = wrong}).run().differences,
             Catch::Contains("base"));
}

}  // namespace
}  // namespace troupe::test
