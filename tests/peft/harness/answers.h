#pragma once

// What transformers and PEFT answered, as tests/reference/make_peft_data.py recorded it.

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/adapter/blend.h"
#include "runtime/request/request.h"

namespace troupe::test {

inline const std::string kBase = "base";  // stands for no adapter

struct ExpectedCase {
  std::vector<TokenId> prompt;
  std::vector<float> prompt_logprobs;  // from position 1 on
  std::vector<TokenId> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenId>> top_tokens;
  std::vector<std::vector<float>> top_logprobs;
};

struct BlendRecipe {
  std::vector<std::pair<std::string, double>> weights;
  BlendOptions options;
};

struct Expected {
  int vocab = 0;
  double noise = 0;      // the root mean square error of PyTorch itself in bf16
  double tolerance = 0;  // for one log-probability
  std::vector<ExpectedCase> cases;
  std::optional<BlendRecipe> blend;
};

// By adapter.
std::map<std::string, Expected> read_answers(const std::string& model);

// A set of answers may be for another set's model or adapters, as when that model is quantised at load.
Architecture model_architecture(const std::string& model);
std::filesystem::path model_folder(const std::string& model);
std::filesystem::path adapter_folder(const std::string& model, const std::string& adapter);

// Troupe's own blend, where adapter_folder holds PEFT's.
AdapterContent make_blend(const std::string& model, const BlendRecipe& recipe,
                          const Architecture& architecture);

}  // namespace troupe::test
