// The parts that read users' schemas and models' answers inside a front.

#include "runtime/calls/answer_reader.h"
#include "runtime/common/error.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/text/unicode/unicode.h"
#include "tests/fuzz/driver/fuzzer.h"

namespace troupe::fuzz {
namespace {

using Kind = grammar::Content::Kind;

// The first byte says what the rest is: a tool's schema in one of the forms, or a kind of constraint.
void screen(std::string_view input) {
  if (input.empty()) return;
  const size_t choice = static_cast<unsigned char>(input[0]) % 10;
  const std::string text(input.substr(1));
  grammar::AnswerShape shape;
  if (choice < 7) {
    const Json function = {{"name", "f"}, {"strict", true}, {"parameters", parse_json(text, "")}};
    shape.calls = {&kCallForms[choice], Json::array({{{"function", function}}})};
  } else {
    shape.content = {choice == 7 ? Kind::schema : choice == 8 ? Kind::regex : Kind::structural_tag, text};
  }
  if (!Json::accept(grammar::answer_grammar(shape))) fail(ErrorKind::internal, "the grammar is not JSON");
}

std::vector<std::string> schema_seeds() {
  std::vector<std::string> seeds = {
      R"(&^(?!a)(?=.)[^\w\s-]{1,3}(?P<n>\x41|\u00e9*?)+\.$)",
      R"('{"format": {"type": "or", "elements": [{"type": "regex", "pattern": "a"}, {"type": "grammar", "grammar": "a"},
          {"type": "json_schema", "style": "gemma", "json_schema": {}}]}})",
      R"('{"triggers": ["<"], "structures": [{"begin": "<a>", "schema": true, "end": "</a>"}]})"};
  for (
      const char* schema :
      {R"({"type": "object", "properties": {"a": {"type": ["string", "null"], "minLength": 1, "maxLength": 99},
            "b": {"type": "number", "exclusiveMinimum": -0.5, "maximum": 12}, "c": {"multipleOf": 3, "minimum": 1}},
            "required": ["a", "z"], "minProperties": 1, "maxProperties": 4})",
       R"({"$defs": {"n": {"$id": "n", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"const": null}]}}}},
            "allOf": [{"$ref": "#/$defs/n"}, {"additionalProperties": true}], "propertyNames": {"maxLength": 4}})",
       R"({"patternProperties": {"^a": {"prefixItems": [{"format": "date"}], "items": {"pattern": "b$"}, "maxItems": 3}},
            "oneOf": [{"properties": {"k": {"enum": [1, {"a": []}]}}, "required": ["k"]}, {"required": ["j"]}]})"}) {
    for (const char choice : {'(', ')', '*', '%'}) seeds.push_back(choice + std::string(schema));
  }
  return seeds;
}

std::vector<AnswerPart> read_in_steps(const AnswerReader::Options& options, std::string_view answer,
                                      size_t step) {
  AnswerReader reader(options);
  std::vector<AnswerPart> parts;
  do {
    size_t length = std::min(step, answer.size());
    while (length < answer.size() && unicode::is_continuation(answer[length])) ++length;
    for (const AnswerPart& part : reader.feed(answer.substr(0, length), length == answer.size())) {
      if (!unicode::is_valid(part.text)) fail(ErrorKind::internal, "a part is not UTF-8");
      const bool goes_on =
          !parts.empty() && parts.back().kind == part.kind && part.kind != AnswerPart::Kind::call;
      if (!goes_on) parts.push_back({part.kind});
      parts.back().text += part.text;
    }
    answer.remove_prefix(length);
  } while (!answer.empty());
  return parts;
}

// The first byte holds the options.
void read_answer(std::string_view input) {
  if (input.empty() || !unicode::is_valid(input.substr(1))) refuse("not an answer");
  static const TextParameters kTexts = {{"s", false}, {"n", true}};
  const auto bit = [&](int number) { return (input[0] >> number & 1) != 0; };
  const AnswerReader::Options options{
      .thinking = bit(0),
      .open_thinking = bit(1) ? "</think>" : "",
      .calls = !bit(2),
      .calls_lead = bit(3),
      .is_tool = [](const std::string& name) { return name == "f"; },
      .text_parameters = [](const std::string&) -> const TextParameters& { return kTexts; },
      .streams = bit(4)};
  const std::vector<AnswerPart> whole = read_in_steps(options, input.substr(1), input.size());
  if (read_in_steps(options, input.substr(1), 1 + (input[0] >> 5 & 3)) != whole)
    fail(ErrorKind::internal, "the answer reads differently in pieces");
  for (size_t i = 0; i < whole.size(); ++i) {
    if (whole[i].kind != AnswerPart::Kind::arguments) continue;
    if (i == 0 || whole[i - 1].kind != AnswerPart::Kind::call)
      fail(ErrorKind::internal, "arguments have no call");
    if (!options.streams && !Json::parse(whole[i].text).is_object())
      fail(ErrorKind::internal, "arguments are no object");
  }
}

std::vector<std::string> answer_seeds() {
  std::vector<std::string> seeds;
  for (
      const char* answer :
      {"<think>\nHm\n</think>\n\nSo <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": "
       "[\"é\\\"\"]}}\n</tool_call>",
       R"(<|python_tag|>{"name": "f", "parameters": {}}; {"parameters": {"a": 1}, "name": "g"})",
       R"([THINK]a[/THINK][TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "1"}][TOOL_CALLS]f[CALL_ID]1[ARGS]{})",
       "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\nnull\n</parameter>\n"
       "<parameter=j>\n[True]\n</parameter>\n</function>\n</tool_call>",
       R"(<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>a<|"|>,<|"|>k<|"|>:[1,{b:None}]}<tool_call|>)",
       "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|end|>"
       "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}"}) {
    for (const char options : {'\x01', '\x11'}) seeds.push_back(options + std::string(answer));
  }
  return seeds;
}

}  // namespace

std::vector<Fuzzer> fuzzers() {
  return {{"schema", schema_seeds, screen}, {"answer", answer_seeds, read_answer}};
}

}  // namespace troupe::fuzz
