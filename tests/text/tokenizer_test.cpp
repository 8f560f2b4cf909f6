#include <thread>

#include "runtime/text/detokenizer.h"
#include "runtime/text/stop_matcher.h"
#include "text_data.h"

namespace troupe::test {

TEST_CASE("Each family encodes and decodes as the reference libraries do") {
  const std::string family =
      GENERATE("gpt2", "smollm2", "llama3", "qwen2", "mistral_nemo", "llama2", "mistral", "gemma", "yi",
               "prefix_space", "other_steps", "yi_model", "internlm2_model", "llama2_model", "mistral_model",
               "collapsing_model", "qwen1");
  const ModelText text(family_files(family));
  const SortedJson cases = parse_sorted_json(text_data("tokenizers/" + family + "/expected.json"), family);
  REQUIRE(cases.size() > 10);
  for (const SortedJson& expected : cases) {
    const std::string input = expected.at("text");
    CAPTURE(family, input);
    const Tokens tokens = text.encode(input);
    const SortedJson actual = {{"text", input},
                               {"tokens", tokens},
                               {"plain_tokens", text.encode(input, false)},
                               {"decoded", text.decode(tokens)},
                               {"decoded_without_special", text.decode(tokens, true)}};
    for (const auto& [key, value] : expected.items()) CHECK(actual.at(key).dump() == value.dump());
  }
}

TEST_CASE("Long runs of one kind stay within the allowance, which is linear in their length") {
  const ModelText text(family_files(GENERATE("llama3", "mistral_nemo", "gemma")));
  const std::string input = repeated(GENERATE(" ", "the", "A", "\n ", "7"), 50'000);
  CHECK(text.decode(text.encode(input), true) == input);
}

TEST_CASE("Threads share one text") {
  const ModelText text(family_files("qwen2"));
  const std::string input = repeated("The quick café 12345\n", 500);
  std::vector<Tokens> results(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Tokens& result : results)
      threads.emplace_back([&text, &input, &result] { result = text.encode(input); });
  }
  for (const Tokens& result : results) CHECK(result == text.encode(input));
}

TEST_CASE("Ids that the tokenizer lacks decode to nothing") {
  const ModelText text(family_files("gpt2"));
  CHECK(text.decode(Tokens{-1, text.encode("a")[0], text.vocabulary_size(), INT32_MAX}) == "a");
  CHECK_FALSE(text.token_bytes(text.vocabulary_size() - 1).empty());
}

TEST_CASE("A tokenizer that can't be honoured is refused by name") {
  const auto [patch, cause] = GENERATE(table<std::string, std::string>({
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"vocab": {"huge": 2000000000}}})", "2000000000"},
      {R"({"model": {"vocab": {"huge": 1e300}}})", "whole number"},
      {R"({"model": {"merges": ["no such"]}})", "vocab lacks"},
      {R"({"model": {"vocab": null}})", "vocab"},
      {R"({"normalizer": {"type": "Precompiled"}})", "Precompiled"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a"}}})", "regex"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\X*"}}})", "\\X"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
  }));
  CHECK_THROWS_WITH(ModelText(patched_files("gpt2", patch)), Contains("tokenizer.json") && Contains(cause));
}

TEST_CASE("A tokenizer.model that can't be honoured is refused by name") {
  // A field that comes again replaces the earlier one.
  const auto [field, cause] = GENERATE(table<std::string, std::string>({
      {"\x12\x02\x18\x01", "model_type"},
      {"\x1A\x04\x12\x02zz", "precompiled_charsmap"},
      {"\x0A\x05\x0A\x01z\x18\x05", "UNUSED"},
      {"\x0A\x03\x0A\x01\xFF", "UTF-8"},
      {"\x0A\x7F\x0A", "cut short"},
  }));
  TextFiles files = family_files("llama2_model");
  files["tokenizer.model"] += field;
  CHECK_THROWS_WITH(ModelText(files), Contains("tokenizer.model") && Contains(cause));
}

TEST_CASE("Damaged files are refused by name") {
  const std::string name = GENERATE("tokenizer.json", "tokenizer.model", "qwen.tiktoken");
  const std::string content = GENERATE("", "{\"model\": ", "version https://git-lfs.github.com/spec/v1\n");
  CHECK_THROWS_WITH(ModelText(TextFiles{{name, content}}), Contains(name));
}

TEST_CASE("A stream never splits a character") {
  const ModelText text(family_files(GENERATE("gpt2", "llama2")));
  const Tokens tokens = text.encode("a🦜", false);
  Detokenizer stream(text);
  std::vector<std::string> pieces;
  for (const int32_t token : tokens) pieces.push_back(stream.push(token));
  std::erase(pieces, "");
  CHECK(tokens.size() > 3);
  CHECK(pieces == std::vector<std::string>{"a", "🦜"});
  CHECK(stream.finish().empty());

  const Tokens cut(tokens.begin(), tokens.end() - 1);
  CHECK(text.decode(cut) == "a\uFFFD");
  CHECK(text.decode(Tokens{tokens.back(), text.encode("a", false).back()}).starts_with("\uFFFD"));
}

TEST_CASE("An answer keeps its leading space after a prompt") {
  const ModelText text(family_files("llama2"));
  const int32_t word = text.encode("the", false).at(0);
  CHECK(Detokenizer(text, text.encode("over")).push(word).starts_with(' '));
  CHECK_FALSE(Detokenizer(text, text.encode("")).push(word).starts_with(' '));
}

TEST_CASE("Stop strings match however the text is cut") {
  const std::string text = "x ababac é</end> y";
  const size_t size = GENERATE(1, 2, 3, 7, 100);
  const auto stream = [&](StopMatcher matcher) {
    std::string out;
    for (size_t at = 0; at < text.size(); at += size) out += matcher.push(text.substr(at, size));
    out += matcher.finish();
    return out + "|" + matcher.matched().value_or("none");
  };
  CHECK(stream(StopMatcher({"</end>", "abac"})) == "x ab|abac");
  CHECK(stream(StopMatcher({"</end>", "é</end>"})) == "x ababac |é</end>");
  CHECK(stream(StopMatcher({"</end>"}, true)) == "x ababac é</end>|</end>");
  CHECK(stream(StopMatcher({" yes"})) == text + "|none");
}

TEST_CASE("Only what may begin a stop string is held back") {
  StopMatcher matcher({"STOP"});
  CHECK(matcher.push("a ST") == "a ");
  CHECK(matcher.push("O").empty());
  CHECK(matcher.push("S") == "STO");
  CHECK_THROWS_WITH(StopMatcher({""}), Contains("empty"));
}

}  // namespace troupe::test
