#include <catch2/catch.hpp>

#include "runtime/calls/answer_reader.h"

namespace troupe {
namespace {

using Parts = std::vector<std::string>;

AnswerReader::Options usual_options(bool streams) {
  static const TextParameters kTexts = {{"s", false}, {"maybe", true}};
  return {.thinking = true,
          .calls = true,
          .is_tool = [](const std::string& name) { return name == "f" || name == "g"; },
          .text_parameters = [](const std::string&) -> const TextParameters& { return kTexts; },
          .streams = streams};
}

// Thinking is in parentheses, and a call is its name and then its arguments.
Parts read_in_pieces(const AnswerReader::Options& options, std::string_view answer, size_t step) {
  AnswerReader reader(options);
  std::vector<AnswerPart> parts;
  for (size_t at = 0; at < answer.size(); at += step) {
    for (const AnswerPart& part : reader.feed(answer.substr(at, step), at + step >= answer.size())) {
      const bool goes_on =
          part.kind == AnswerPart::Kind::arguments ||
          (!parts.empty() && parts.back().kind == part.kind && part.kind != AnswerPart::Kind::call);
      if (!goes_on) parts.push_back({part.kind});
      parts.back().text += part.text;
    }
  }
  Parts shown;
  for (const auto& [kind, text] : parts)
    shown.push_back(kind == AnswerPart::Kind::thinking ? '(' + text + ')' : text);
  return shown;
}

void check_every_cut(AnswerReader::Options options, const std::string& answer, const Parts& expected) {
  for (const bool streams : {false, true}) {
    options.streams = streams;
    for (size_t step = 1; step <= answer.size(); ++step) {
      CAPTURE(answer, streams, step);
      REQUIRE(read_in_pieces(options, answer, step) == expected);
    }
  }
}

using Case = std::pair<std::string, Parts>;

TEST_CASE("each form's calls are found however the answer is cut") {
  const auto [answer, expected] = GENERATE(values<Case>({
      {"<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>", {R"(f{"a":1})"}},
      {"One moment.\n<tool_call>{\"name\": \"f\", \"arguments\": {}}</tool_call>\n"
       "<tool_call>{\"arguments\": {\"s\": \"}</tool_call>\"}, \"name\": \"g\"}</tool_call>\n",
       {"One moment.", "f{}", R"(g{"s":"}</tool_call>"})"}},
      {R"(<tool_call>{"name": "unclosed", "arguments": {}})", {"unclosed{}"}},
      {R"(<tool_call>{"name": "bare"}</tool_call> Done)", {"bare{}", " Done"}},
      {R"({"name": "f", "parameters": {"z": "a b", "a": [1]}})", {R"(f{"z":"a b","a":[1]})"}},
      {R"(<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": {"s": "\";"}})",
       {"f{}", R"(g{"s":"\";"})"}},
      {R"([TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}, {"name": "g", "arguments": {}}])",
       {R"(f{"a":1})", "g{}"}},
      {R"(Sure.[TOOL_CALLS]f[ARGS]{"a": "]"}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{})",
       {"Sure.", R"(f{"a":"]"})", "g{}"}},
      {"<tool_call>\n<function=f>\n<parameter=s>\n12\n\"x\"\n</parameter>\n<parameter=n>\n12\n</parameter>\n"
       "<parameter=on>\nTrue\n</parameter>\n<parameter=maybe>\nnull\n</parameter>\n<parameter=list>\n[1, "
       "\"</parameter>\"]\n"
       "</parameter>\n<parameter=word>\n[0, 1) so\n</parameter>\n</function>\n</tool_call>\n"
       "<tool_call>\n<function=g>\n</function>\n</tool_call>",
       {R"(f{"s":"12\n\"x\"","n":12,"on":true,"maybe":null,"list":[1,"</parameter>"],"word":"[0, 1) so"})",
        "g{}"}},
      {R"(<|tool_call>call:f{s:<|"|>a,"b"}<|"|>,n:-1.5,deep:{list:[true,null,<|"|><|"|>]}}<tool_call|><|tool_call>call:g{}<tool_call|>)",
       {R"(f{"s":"a,\"b\"}","n":-1.5,"deep":{"list":[true,null,""]}})", "g{}"}},
      {"<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
       "<|constrain|>json<|message|>{\"a\": 1}",
       {"(Ask.)", R"(f{"a":1})"}},
      {" to=functions.f<|channel|>commentary json<|message|>{}", {"f{}"}},
      {"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant "
       "to=functions.g<|channel|>commentary<|message|>{}",
       {"Wait.", "g{}"}},
  }));
  check_every_cut(usual_options(false), answer, expected);
}

TEST_CASE("each form's thinking is kept apart") {
  const auto [answer, expected] = GENERATE(values<Case>({
      {"<think>\nA <tool_call> b.\n\nc\n</think>\n\nFour.\n", {"(A <tool_call> b.\n\nc)", "Four.\n"}},
      {"<think>\n\n</think>\n\n<tool_call>{\"name\": \"f\"}</tool_call>", {"f{}"}},
      {"<think>cut short", {"(cut short)"}},
      {"<|channel>thought\nHm.<channel|>Four.", {"(Hm.)", "Four."}},
      {"[THINK]Hm.[/THINK]Four.", {"(Hm.)", "Four."}},
      {"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
       {"(Hm.)", "Four."}},
      {"Write <think> first.", {"Write <think> first."}},
  }));
  AnswerReader::Options options = usual_options(false);
  options.calls = GENERATE(false, true) || expected == Parts{"f{}"};
  check_every_cut(options, answer, expected);
}

TEST_CASE("thinking that the prompt began ends at its mark, and only if it is asked for") {
  AnswerReader::Options options = usual_options(false);
  options.open_thinking = "</think>";
  check_every_cut(options, "Hm.\n</think>\nFour.", {"(Hm.)", "Four."});
  options.thinking = false;
  check_every_cut(options, "<think>Hm.</think>Four.", {"<think>Hm.</think>Four."});
}

TEST_CASE("what only looks like a call stays content") {
  const std::string answer = GENERATE(
      "1 < 2, and <tool is no tag ", R"({"name": "Paris", "population": 2})", "[1]", "[TOOL_CALLS] are fun",
      "<tool_call>not JSON</tool_call> more", R"(<tool_call>{"name": "cut", "argu)", " to=day",
      "<|channel|> 4", R"({"name": "other", "parameters": {}} is how to call it)", " \n", " Hello");
  check_every_cut(usual_options(false), answer, {answer});
}

TEST_CASE("a broken call stays content, unless it has been streamed") {
  const std::string answer = R"(<tool_call>{"name": "f", "arguments": {"a": "cu)";
  CHECK(read_in_pieces(usual_options(false), answer, 1) == Parts{answer});
  CHECK(read_in_pieces(usual_options(true), answer, 1) == Parts{R"(f{"a":"cu)"});
}

TEST_CASE("an answer in JSON may hold marks, and a name") {
  AnswerReader::Options options = usual_options(false);
  options.calls_lead = true;
  for (const std::string answer :
       {R"({"a": "<tool_call>{\"name\": \"f\"}</tool_call>"})", R"({"name": "Ada"})"})
    check_every_cut(options, answer, {answer});
  check_every_cut(options, R"({"name": "f", "parameters": {}})", {"f{}"});
}

TEST_CASE("content and arguments come out as they arrive") {
  using Kind = AnswerPart::Kind;
  AnswerReader reader(usual_options(true));
  CHECK(reader.feed("Hello <t", false) == std::vector<AnswerPart>{{Kind::content, "Hello"}});
  CHECK(reader.feed("ool_call><function=f><parameter=s>\nPar", false) ==
        std::vector<AnswerPart>{{Kind::call, "f"}, {Kind::arguments, R"({"s":"Par)"}});
  CHECK(reader.feed("is\n</para", false) == std::vector<AnswerPart>{{Kind::arguments, "is"}});
}

TEST_CASE("a long call is found, and what follows it too") {
  const std::string arguments = R"({"s":")" + std::string(20000, 'x') + R"("})";
  const std::string answer = R"(<tool_call>{"name": "f", "arguments": )" + arguments + "}</tool_call>Done";
  CHECK(read_in_pieces(usual_options(true), answer, 7) == Parts{"f" + arguments, "Done"});
}

}  // namespace
}  // namespace troupe
