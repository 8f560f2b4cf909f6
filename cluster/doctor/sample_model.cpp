#include "cluster/doctor/sample_model.h"

#include <cmath>

#include "bench/load/random_adapter.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/simd.h"
#include "runtime/adapter/build_pack.h"
#include "runtime/adapter/import.h"
#include "runtime/common/json.h"
#include "runtime/store/disk.h"

namespace troupe::doctor {
namespace {

constexpr char kSampleConfig[] = R"({
  "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256,
  "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 512,
  "max_position_embeddings": 256, "rms_norm_eps": 1e-6, "tie_word_embeddings": false})";
constexpr int kSampleRanks[] = {5, 16, 40};
// Together the prompts are long enough for the kernels of a prefill.
constexpr int kPromptTokens = 19;
// Enough steps for a GPU to record a graph and to replay it.
constexpr int kNewTokens = 6;

// The benchmarks' random adapters change the output too little to show a wrong kernel.
AdapterContent strong_adapter(const std::filesystem::path& folder, const Architecture& architecture,
                              int rank) {
  load::write_random_adapter(folder, architecture, rank, {}, rank);
  const AdapterContent faint = import_adapter(folder);
  Json config = parse_json(faint.config(), "a sample adapter");
  config["lora_alpha"] = rank;
  return {config.dump(), faint.tensors(), {}};
}

}  // namespace

SampleModel::SampleModel(kernels::Packing packing) : packing_(packing) {
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  write_durably(folder.path() / "config.json", kSampleConfig);
  architecture_ = read_architecture(folder.path());
  pack_projections(architecture_, packing);
  weights_ = random_weights(architecture_, 0);
  for (const int rank : kSampleRanks) {
    const std::string name = fmt::format("r{}", rank);
    adapters_.emplace(name, strong_adapter(folder.path() / name, architecture_, rank));
  }
}

std::shared_ptr<ModelShard> SampleModel::load(const std::string& device, kernels::Shard shard,
                                              const BackendFactory& make_backend) const {
  const EngineOptions options{.device = device,
                              .threads = 2,
                              .pool_bytes = 8 << 20,
                              .step_tokens = 128,
                              .max_running = 8,
                              .shard = shard};
  return std::make_shared<ModelShard>(architecture_, *weights_, options, make_backend);
}

std::vector<SampleModel::Answer> SampleModel::answer(Engine& engine) const {
  std::vector<Answer> prompts(1);
  for (const auto& adapter : adapters_) prompts.push_back({adapter.first});
  TokenId token = 0;
  for (Answer& prompt : prompts) {
    for (int i = 0; i < kPromptTokens; ++i)
      prompt.tokens.push_back(token = (token + 37) % architecture_.shape.vocab);
  }
  return run(engine, prompts, kNewTokens);
}

double SampleModel::difference_from_cpu(const std::vector<Answer>& answers) const {
  Engine reference(load("cpu", {},
                        [](const kernels::BackendOptions& options) {
                          return kernels::make_cpu_backend(options, *kernels::cpu::supported_simd().back());
                        }),
                   {});
  const std::vector<Answer> expected = run(reference, answers, 0);
  double largest = 0;
  for (size_t i = 0; i < answers.size(); ++i) {
    for (size_t position = 0; position < expected[i].logprobs.size(); ++position) {
      const double difference = std::abs(answers[i].logprobs.at(position) - expected[i].logprobs[position]);
      largest = std::max(largest, std::isnan(difference) ? HUGE_VAL : difference);
    }
  }
  return largest;
}

std::vector<SampleModel::Answer> SampleModel::run(Engine& engine, std::vector<Answer> prompts,
                                                  int new_tokens) const {
  for (RequestId id = 0; id < prompts.size(); ++id) {
    prompts[id].logprobs.clear();
    engine.submit({.id = id,
                   .tokens = prompts[id].tokens,
                   .prompt_length = static_cast<int>(prompts[id].tokens.size()),
                   .max_new_tokens = new_tokens,
                   .adapter = prompts[id].adapter,
                   .sampling = {.temperature = 0},
                   .score_prompt = true});
  }
  for (size_t open = prompts.size(); open > 0;) {
    const EngineEvents events = engine.step();
    for (const std::string& name : events.wanted_adapters) {
      engine.provide_adapter(name, std::make_shared<Pack>(build_pack(adapters_.at(name), architecture_,
                                                                     *weights_, engine.host_allocator())));
    }
    for (const RequestUpdate& update : events.updates) {
      if (update.error) throw Error(*update.error);
      Answer& answer = prompts.at(update.id);
      for (const ScoredToken& scored : update.tokens) {
        if (scored.position == std::ssize(answer.tokens)) answer.tokens.push_back(scored.token);
        answer.logprobs.push_back(scored.logprob);
      }
      if (update.finish != FinishReason::none) --open;
    }
  }
  return prompts;
}

}  // namespace troupe::doctor
