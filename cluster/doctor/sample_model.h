#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/adapter/content.h"
#include "runtime/engine/engine.h"

namespace troupe::doctor {

// A tiny Llama of random weights, with a few adapters. It needs no download.
class SampleModel {
 public:
  // Logits near 1 pass through about 64 roundings to bf16, each of 2^-9. Their errors add up to a standard
  // deviation of sqrt(64) * 2^-9, and this allows eight of those.
  static constexpr double kTolerance = 8 * 0x1p-9 * 8;

  struct Answer {
    std::string adapter;
    std::vector<TokenId> tokens;  // the prompt and what followed
    std::vector<float> logprobs;  // of each but the first
  };

  explicit SampleModel(kernels::Packing packing = {});

  kernels::Packing packing() const { return packing_; }
  std::shared_ptr<ModelShard> load(const std::string& device, kernels::Shard shard = {},
                                   const BackendFactory& make_backend = {}) const;

  // The base and each adapter continue a prompt, in one batch.
  std::vector<Answer> answer(Engine& engine) const;
  // Has the CPU's plainest kernels score the same tokens. Returns the largest change of a log-probability.
  double difference_from_cpu(const std::vector<Answer>& answers) const;

 private:
  std::vector<Answer> run(Engine& engine, std::vector<Answer> prompts, int new_tokens) const;

  kernels::Packing packing_;
  Architecture architecture_;
  std::unique_ptr<Weights> weights_;
  std::map<std::string, AdapterContent> adapters_;
};

}  // namespace troupe::doctor
