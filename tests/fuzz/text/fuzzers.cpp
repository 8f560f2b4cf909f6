#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/text/jinja/template.h"
#include "runtime/text/model_text.h"
#include "runtime/text/unicode/unicode.h"
#include "tests/fuzz/driver/fuzzer.h"
#include "tests/support/files.h"

namespace troupe::fuzz {
namespace {

using namespace std::string_literals;

// The tokenizer fuzzer's input is a text to encode and then an adapter's files, each after a line with its
// name.
constexpr std::string_view kNextFile = "\n==";
constexpr std::string_view kSampleText =
    "<s>the fox's  café\u0323 12\n<|end|> word <tool>🦜 ▁thethethethethethethe the";
// An endless loop would otherwise take seconds of each run.
constexpr size_t kFuzzingSteps = 50'000;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

std::string sample(const std::string& name) {
  return read_file(test::source_path("tests/data/text") / name, kMaxTextFileBytes);
}

std::string adapter_with(const TextFiles& files) {
  std::string input(kSampleText);
  for (const auto& [name, bytes] : files) input.append(kNextFile).append(name).append("\n").append(bytes);
  return input;
}

// With few tokens, so that most mutations fall on the steps.
std::string small_tokenizer_json(const std::string& family) {
  SortedJson file = parse_sorted_json(sample("tokenizers/" + family + "/tokenizer.json"), family);
  file["model"]["vocab"] = {{"<unk>", 0}, {"t", 3}, {"h", 4},     {"e", 5},     {"th", 6},     {"the", 7},
                            {"▁", 8},     {"Ġ", 9}, {"▁the", 10}, {"Ġthe", 11}, {"<0x0A>", 12}};
  file["model"]["merges"] = {"t h", SortedJson::array({"th", "e"}), "▁ the", "Ġ the"};
  SortedJson& added = file["added_tokens"];
  if (added.size() > 5) added.erase(added.begin(), added.end() - 5);
  return file.dump();
}

std::string small_sentencepiece_model() {
  const auto field = [](char number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
  };
  std::string model = field(2, "\x18\x02\x98\x02\x01") + field(3, "\x18\x01\x20\x01");
  for (const auto& [name, type] : {std::pair("<unk>", '\2'),
                                   {"<s>", '\3'},
                                   {"t", '\1'},
                                   {"h", '\1'},
                                   {"▁", '\1'},
                                   {"th", '\1'},
                                   {"the", '\1'},
                                   {"fox", '\4'},
                                   {"<0x0A>", '\6'}}) {
    model += field(1, field(1, name) + "\x15\0\0\x80\xBF\x18"s + type);
  }
  return model;
}

std::vector<std::string> tokenizer_seeds() {
  std::vector<std::string> seeds = {
      adapter_with({{"tokenizer.model", small_sentencepiece_model()}}),
      adapter_with(
          {{"tokenizer.model", small_sentencepiece_model()},
           {"tokenizer_config.json", R"({"legacy":false,"add_bos_token":false,"add_eos_token":true})"}}),
      adapter_with({{"qwen.tiktoken", "dA== 0\naA== 1\nZQ== 2\ndGg= 3\ndGhl 4\nIA== 5\n"},
                    {"generation_config.json",
                     R"({"chat_format":"chatml","top_k":5,"top_p":0.5,"eos_token_id":[1]})"}}),
      adapter_with(
          {{"tokenizer_config.json",
            R"({"added_tokens_decoder":{"20":{"content":"fox","lstrip":true,"special":false}},)"
            R"("eos_token":"<|end|>","extra_special_tokens":{"a_token":"12"},)"
            R"("chat_template":[{"name":"default","template":"{{messages[-1].content~eos_token}}"}]})"}}),
      adapter_with({{"added_tokens.json", R"({"word":30})"},
                    {"special_tokens_map.json",
                     R"({"pad_token":{"content":"word"},"additional_special_tokens":["f"]})"},
                    {"chat_template.json", R"({"chat_template":"{{a}}"})"},
                    {"chat_template.jinja", "{{bos_token}}\r\n"},
                    {"config.json", R"({"text_config":{"eos_token_id":2}})"}})};
  for (const char* family : {"gpt2", "smollm2", "llama3", "qwen2", "mistral_nemo", "llama2", "mistral",
                             "gemma", "prefix_space", "other_steps"}) {
    seeds.push_back(adapter_with({{"tokenizer.json", small_tokenizer_json(family)}}));
  }
  return seeds;
}

void run_tokenizer(std::string_view input) {
  static const ModelText base(TextFiles{{"tokenizer.json", small_tokenizer_json("llama2")}});
  const auto take_until = [&](std::string_view end) {
    const std::string_view part = input.substr(0, input.find(end));
    input.remove_prefix(std::min(part.size() + end.size(), input.size()));
    return part;
  };
  const std::string_view prompt = take_until(kNextFile);
  TextFiles files;
  while (!input.empty()) {
    const std::string name(take_until("\n"));
    files[name] = take_until(kNextFile);
  }
  const ModelText text = base.overlaid_with(std::move(files));

  std::vector<int32_t> tokens = text.encode(prompt);
  require(text.encode_at_most(tokens.size(), prompt) == tokens, "a text that fits is encoded");
  require(tokens.empty() || !text.encode_at_most(tokens.size() - 1, prompt), "a longer text is not");
  for (int32_t id = -1; id < 32; ++id) tokens.push_back(id);
  require(unicode::is_valid(text.decode(tokens)), "decoded text is UTF-8");
}

std::vector<std::string> jinja_seeds() {
  std::vector<std::string> seeds;
  for (const char* name : {"brackets", "headers", "parts", "thinking"})
    seeds.push_back(sample("templates/"s + name + ".jinja"));
  const Json snippets = parse_json(sample("snippets.json"), "snippets.json");
  for (const auto& snippet : snippets.at("results").items()) {
    if (!snippet.value().is_null()) seeds.push_back(snippet.key());
  }
  return seeds;
}

Json sample_variables() {
  const Json snippets = parse_json(sample("snippets.json"), "snippets.json");
  Json variables = parse_json(snippets.at("variables").get<std::string>(), "the variables");
  variables.update(parse_json(R"({"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": true,
      "large": 9223372036854775807, "small": -9223372036854775808,
      "tools": [{"type": "function", "function": {"name": "f", "description": "é", "parameters": {}}}],
      "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi 🙂"},
                   {"role": "assistant", "content": "<mind>hm</mind>Yes."}, {"role": "user", "content": "So?"}]})",
                              "the chat"));
  return variables;
}

void run_jinja(std::string_view source) {
  static const Json variables = sample_variables();
  require(unicode::is_valid(jinja::Template(source).render(variables, kFuzzingSteps)), "a prompt is UTF-8");
}

}  // namespace

std::vector<Fuzzer> fuzzers() {
  return {{"tokenizer", tokenizer_seeds, run_tokenizer}, {"jinja", jinja_seeds, run_jinja}};
}

}  // namespace troupe::fuzz
