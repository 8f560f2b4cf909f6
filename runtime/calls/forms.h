#pragma once
// How each family of models writes its tool calls and its thinking. Grammars and readers both go by these.

#include <string_view>

namespace troupe {

// How a model writes a call's arguments.
enum class Notation { json, xml, gemma };

inline constexpr std::string_view kParameterBegin = "<parameter=";
inline constexpr std::string_view kParameterEnd = "</parameter>";
inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Calls are: opening, call, [separator, call]..., closing. A call is: begin, name, middle, arguments, end.
struct CallForm {
  std::string_view name;
  std::string_view sign;     // what a chat template with this form contains
  std::string_view trigger;  // what the calls start with; empty if they can only be the whole answer
  std::string_view opening;
  std::string_view begin;
  std::string_view middle;
  std::string_view end;
  std::string_view separator;
  std::string_view closing;
  Notation notation = Notation::json;

  // Whether a call is one JSON object, whose keys a model may also write in another order.
  bool is_one_object() const { return begin.ends_with(R"({"name": ")"); }
};

// A chat template's form is the first of these whose sign it contains.
inline constexpr CallForm kCallForms[] = {
    {"harmony", "<|channel|>", "<|channel|>commentary to=functions.", "",
     "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", "", ""},
    {"gemma4", "<|tool_call>", "<|tool_call>", "", "<|tool_call>call:", "", "<tool_call|>", "", "",
     Notation::gemma},
    {"qwen3_xml", "<function=", "<tool_call>", "", "<tool_call>\n<function=", ">\n",
     "</function>\n</tool_call>", "\n", "", Notation::xml},
    {"hermes", "<tool_call>", "<tool_call>", "", "<tool_call>\n{\"name\": \"", R"(", "arguments": )",
     "}\n</tool_call>", "\n", ""},
    {"mistral", "[ARGS]", "[TOOL_CALLS]", "", "[TOOL_CALLS]", "[ARGS]", "", "", ""},
    {"mistral_list", "[TOOL_CALLS]", "[TOOL_CALLS]", "[TOOL_CALLS][", R"({"name": ")", R"(", "arguments": )",
     "}", ", ", "]"},
    {"llama3_json", "ipython", "", "", R"({"name": ")", R"(", "parameters": )", "}", "; ", ""}};

// Thinking is: open, thoughts, close, and up to two line breaks.
struct ThinkingForm {
  std::string_view sign;
  std::string_view open;
  std::string_view close;
};

inline constexpr ThinkingForm kThinkingForms[] = {
    {"<|channel|>", "<|channel|>analysis<|message|>", "<|end|>"},
    {"<|channel>", "<|channel>thought", "<channel|>"},
    {"[THINK]", "[THINK]", "[/THINK]"},
    {"think>", "<think>", "</think>"}};

// Harmony's answer is a row of messages, each with a header.
namespace harmony {
inline constexpr const CallForm* kCalls = &kCallForms[0];
inline constexpr const ThinkingForm* kThinking = &kThinkingForms[0];
inline constexpr std::string_view kNextMessage = "<|start|>assistant";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kRecipient = " to=functions.";
inline constexpr std::string_view kBody = "<|message|>";
inline constexpr std::string_view kFinal = "<|channel|>final<|message|>";
}  // namespace harmony

// Null if there is none of that name.
const CallForm* find_call_form(std::string_view name);

// Whether a token is a mark of some form. Tokenizers call those special, but AnswerReader must see them.
bool marks_calls(std::string_view token);
bool marks_thinking(std::string_view token);

}  // namespace troupe
