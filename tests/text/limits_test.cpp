#include "text_data.h"

namespace troupe::test {
namespace {

// Repeats `member`, with its number in place of {0}.
std::string numbered(const std::string& member, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += (i > 0 ? "," : "") + fmt::format(fmt::runtime(member), i);
  return all;
}

}  // namespace

TEST_CASE("A template's work is limited") {
  const std::string loop = "{% set n = namespace(v='a') %}{% for i in range(100000) %}";
  const std::string long_key = "{% set d = {'a' * 1000 * 10000: 1} %}";
  const auto [source, cause] = GENERATE_COPY(table<std::string, std::string>({
      {loop + "{% for j in range(100000) %}{% endfor %}{% endfor %}", "it takes over"},
      {loop + "{% set n.v = n.v + n.v %}{% endfor %}", "text of over"},
      {loop + "{{ 'a' * 1000000 }}{% endfor %}", "over"},
      {loop + "{% set n.v = [n.v] %}{% endfor %}", "nests values"},
      {"{{ [1] * 1000000000 }}", "memory"},
      {"{% set s = 'a' * 5000 * 5000 %}{{ ([s] * 100) | map('replace', 'b', 'c') | list | length }}", "it "},
      {"{% set n = namespace(v=[]) %}{% for i in range(60) %}{% set n.v = [n.v, n.v] %}{% endfor %}"
       "{{ n.v == n.v }}",
       "it takes over"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurses"},
      {long_key + "{% macro m() %}{{ m(**d) }}{% endmacro %}{{ m() }}", "memory"},
      {"{% macro m() %}{{ m(" + numbered("a{}=1", 20'000) + ") }}{% endmacro %}{{ m() }}", "memory"},
      {"{% macro m() %}{{ m(*(varargs + varargs)) }}{% endmacro %}{{ m(1) }}", "memory"},
      {"{{ 9 ** 99 }}", "62 bits"},
      {"{{ " + repeated("(", 10'000) + " }}", "nests deeper"},
      {repeated("{% if 1 %}", 10'000), "nests deeper"},
      {"{{ 1" + repeated(" + 1", 10'000) + " }}", "in a row"},
      {repeated("text ", 300'000), "longer than"},
  }));
  CHECK_THROWS_WITH(render(source), Contains(cause));
}

TEST_CASE("A template whose steps are dear runs out of time") {
  const std::string copying =
      "{% set d = {'a' * 1000 * 30000: 1} %}{{ ([[]] * 99999) | map('select', **d) }}";
  CHECK_THROWS_WITH(render(copying), Contains("seconds"));
}

TEST_CASE("A tokenizer's work is limited") {
  const auto splitting_by = [](const std::string& regex) {
    return ModelText(patched_files(
        "gpt2", R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": ")" + regex + "\"}}}"));
  };
  CHECK_THROWS_WITH(splitting_by("(a|aa)+[bc]").encode(repeated("a", 200)), Contains("too much work"));
  CHECK_THROWS_WITH(splitting_by("(?=a*+[bc])a").encode(repeated("a", 200'000)), Contains("too much work"));

  const std::string doubling = R"({"type": "Replace", "pattern": {"String": "z"}, "content": "zzzz"})";
  const ModelText growing(patched_files("gpt2", R"({"normalizer": {"type": "Sequence", "normalizers": [)" +
                                                    repeated(doubling + ",", 30) + doubling + "]}}"));
  CHECK_THROWS_WITH(growing.encode("z"), Contains("grows"));

  const ModelText composing(family_files("qwen2"));
  CHECK_THROWS_WITH(composing.encode(repeated("\u0307\u0323", 1000)), Contains("combining marks"));
  CHECK_THROWS_WITH(composing.encode(repeated("a" + repeated("\u0307\u0323", 500), 200)),
                    Contains("long runs"));
  CHECK_THROWS_WITH(composing.encode("a\xC3"), Contains("UTF-8"));
}

TEST_CASE("What an adapter's files hold is limited") {
  const auto tokenizer_with = [](const std::string& patch) { return patched_files("gpt2", patch); };
  const auto config_with = [](const std::string& members) {
    return TextFiles{{"tokenizer_config.json", "{" + members + "}"}};
  };
  const ModelText base = llama_with({});
  const auto check = [&](const TextFiles& files, const std::string& cause) {
    CHECK_THROWS_WITH(base.overlaid_with(files), Contains(cause));
  };
  check({{"tokenizer.model", std::string(17 << 20, 'a')}}, "tokenizer.model is longer than");
  check(config_with(R"("extra_special_tokens": {)" + numbered(R"("{}_token": "a")", 300) + "}"),
        "have a name");
  check(config_with(R"("extra_special_tokens": [)" + repeated(R"("",)", 300'000) + R"(""])"), "added tokens");
  check({{"config.json", R"({"eos_token_id": [)" + numbered("{}", 2000) + "]}"}}, "eos_token_id has over");
  check(tokenizer_with(R"({"normalizer": {"type": "Prepend", "prepend": ")" + repeated("a", 5000) + "\"}}"),
        "prepend is longer");
  check(tokenizer_with(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" +
                       numbered(R"({{"type": "ByteLevel"}})", 3) + "]}}"),
        "ByteLevel or Metaspace");
}

TEST_CASE("An adapter's text reports the memory that it doesn't share") {
  const ModelText base = llama_with({});
  CHECK(base.overlaid_with(family_files("llama3")).own_memory_bytes() < 10'000);
  CHECK(base.overlaid_with(patched_files("gpt2", R"({"model": {"vocab": {"far": 500000}}})"))
            .own_memory_bytes() > 500'000 * sizeof(std::string));
}

TEST_CASE("A text is encoded if and only if it has no more tokens than are wanted") {
  const ModelText text(family_files(GENERATE("llama3", "gemma", "other_steps", "collapsing_model", "qwen1")));
  const std::string input = repeated(GENERATE("the quick fox ", " ", "the", "🦜", "<s>"), 500);
  const Tokens tokens = text.encode(input);
  CHECK(text.encode_at_most(tokens.size(), input) == tokens);
  if (!tokens.empty()) CHECK_FALSE(text.encode_at_most(tokens.size() - 1, input));
}

TEST_CASE("A text that is too long is not encoded to its end") {
  const ModelText text(patched_files(
      "gpt2", R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+[bc]| "}}})"));
  const std::string endless_at_its_end = repeated("the fox ", 100) + repeated("a", 200);
  CHECK_FALSE(text.encode_at_most(50, endless_at_its_end));
}

}  // namespace troupe::test
