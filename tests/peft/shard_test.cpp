// Tensor parallel over real UCX links, with each shard on a thread. tests/e2e has them in processes.

#include <catch2/catch.hpp>
#include <future>

#include "runtime/transfer/ucx_link.h"
#include "tests/peft/harness/comparison.h"
#include "tests/peft/masks.h"
#include "tests/peft/outputs.h"

namespace troupe::test {
namespace {

class ThreadGroup {
 public:
  explicit ThreadGroup(int count) : count_(count) {}

  // Loads the shards the first time. The result must end before this object.
  std::unique_ptr<Engine> form(const Architecture& model, const Weights& weights, EngineOptions options) {
    for (int index = static_cast<int>(shards_.size()); index < count_; ++index) {
      options.shard = {index, count_};
      shards_.push_back(std::make_shared<ModelShard>(model, weights, options));
    }
    const LeaderLink steps = listen_for_followers({}, count_);
    const LeaderLink packs = listen_for_followers({}, count_);
    links_ = {{steps.link, packs.link}};
    followers_.clear();
    for (int index = 1; index < count_; ++index) {
      links_.push_back(
          {connect_to_leader({}, steps.invitation, index), connect_to_leader({}, packs.invitation, index)});
      followers_.push_back(std::async(
          std::launch::async, [shard = shards_[index], links = links_.back()] { follow(*shard, links); }));
    }
    return std::make_unique<Engine>(shards_[0], links_[0]);
  }

  ComparisonSetup setup(const std::string& model) {
    return {.model = model, .make_engine = [this](const auto&... arguments) { return form(arguments...); }};
  }

  const ModelShard& shard(int index) const { return *shards_[index]; }
  void break_at(int index) { break_group(*shards_[index], links_[index], "pulled out"); }

 private:
  int count_;
  std::vector<std::shared_ptr<ModelShard>> shards_;
  std::vector<GroupLinks> links_;
  std::vector<std::future<void>> followers_;
};

TEST_CASE("Shards equal PEFT for every family and kind of adapter", "[shards]") {
  const std::string model = GENERATE(from_range(reference_models()));
  // Some of the quantised models have too few inputs for four.
  const int most = model_architecture(model).stored_packed && model != "llama_gptq_desc_act" ? 2 : 4;
  const int shards = GENERATE_COPY(range(2, most + 1, 2));
  CAPTURE(model, shards);
  ThreadGroup group(shards);
  ComparisonSetup setup = group.setup(model);
  setup.options.pipeline_depth = shards / 2;
  CHECK(Comparison(setup).run().differences == std::string());
}

TEST_CASE("Shards apply the same masks", "[shards]") {
  ThreadGroup group(2);
  ComparisonSetup setup = group.setup("qwen3");
  setup.adapters = {kBase, "grown", "shrunk"};
  setup.options.pipeline_depth = 2;
  check_masks(setup);
}

TEST_CASE("Shards give scores, vectors and processed log-probabilities", "[shards]") {
  ThreadGroup group(2);
  check_pooled_outputs(group.setup("llama"));
  check_processed_logprobs(group.setup("llama"));
}

TEST_CASE("Shards verify drafts", "[shards]") {
  ThreadGroup group(2);
  ComparisonSetup setup = group.setup("qwen3_5_text");
  setup.adapters = {"r8"};
  setup.options.pipeline_depth = 2;
  CHECK(Comparison(setup).run_with_drafts().differences == std::string());
}

TEST_CASE("A shard holds and receives only its part", "[shards]") {
  ThreadGroup alone(1);
  ThreadGroup pair(2);
  ComparisonSetup setup = pair.setup("llama");
  setup.adapters = {"r200"};
  CHECK(Comparison(setup).run().differences == std::string());
  setup.make_engine = alone.setup("llama").make_engine;
  CHECK(Comparison(setup).run().differences == std::string());

  CHECK(pair.shard(1).plan().weight_bytes < alone.shard(0).plan().weight_bytes * 0.51);
  // One of each pair of low-rank matrices is split.
  CHECK(pair.shard(1).adapter_bytes_copied() < alone.shard(0).adapter_bytes_copied() * 0.75);
}

TEST_CASE("A group breaks as one, names the shard, and forms again without loading", "[shards]") {
  ThreadGroup group(4);
  ComparisonSetup setup = group.setup("llama");
  setup.adapters = {kBase, "r5"};
  {
    Comparison first(setup);
    CHECK(first.run().differences == std::string());
    group.break_at(2);
    CHECK_THROWS_WITH(first.run(), Catch::Contains("shard 2"));
  }
  CHECK(Comparison(setup).run().differences == std::string());
}

}  // namespace
}  // namespace troupe::test
