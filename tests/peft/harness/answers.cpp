#include "tests/peft/harness/answers.h"

#include "runtime/adapter/import.h"
#include "runtime/common/json.h"
#include "tests/support/files.h"

namespace troupe::test {
namespace {

BlendRecipe read_recipe(const Json& json) {
  BlendRecipe recipe{.options = {parse_blend_strategy(json.at("strategy").get<std::string>()),
                                 json.at("density"),
                                 parse_majority_sign(json.at("majority_sign").get<std::string>())}};
  for (const auto& [adapter, weight] : json.at("weights").items())
    recipe.weights.emplace_back(adapter, weight);
  return recipe;
}

Json answers_file(const std::string& model) {
  return read_json_object(source_path("tests/data/answers") / (model + ".json"));
}

// Whose files a set of answers is for, if not its own.
std::string setting(const std::string& model, const char* key, const std::string& otherwise) {
  static std::map<std::string, Json> bases;
  if (!bases.contains(model)) bases[model] = answers_file(model).at(kBase);
  return bases[model].value(key, otherwise);
}

}  // namespace

std::map<std::string, Expected> read_answers(const std::string& model) {
  const Json file = answers_file(model);
  std::map<std::string, Expected> answers;
  for (const auto& [adapter, json] : file.items()) {
    Expected& expected = answers[adapter] = {json.at("vocab"), json.at("noise"), json.at("tolerance")};
    for (const Json& one : json.at("cases")) {
      expected.cases.push_back({one.at("prompt"), one.at("prompt_logprobs"), one.at("tokens"),
                                one.at("logprobs"), one.at("top_tokens"), one.at("top_logprobs")});
    }
    if (json.contains("blend")) expected.blend = read_recipe(json.at("blend"));
  }
  return answers;
}

Architecture model_architecture(const std::string& model) {
  return read_architecture(model_folder(model), parse_quantisation(setting(model, "at_load", "none")));
}

std::filesystem::path model_folder(const std::string& model) {
  return source_path("tests/data/models") / setting(model, "model", model);
}

std::filesystem::path adapter_folder(const std::string& model, const std::string& adapter) {
  return source_path("tests/data/adapters") / setting(model, "adapters", model) / adapter;
}

AdapterContent make_blend(const std::string& model, const BlendRecipe& recipe,
                          const Architecture& architecture) {
  std::vector<BlendPart> parts;
  parts.reserve(recipe.weights.size());
  for (const auto& [adapter, weight] : recipe.weights) {
    parts.push_back({import_adapter(adapter_folder(model, adapter)), weight});
  }
  return blend_adapters(parts, recipe.options, architecture);
}

}  // namespace troupe::test
