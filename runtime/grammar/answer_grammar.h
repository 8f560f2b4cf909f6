#pragma once
// The grammar of a whole answer: its thinking, and then its content or its tool calls. It is one of
// XGrammar's structural tags, in which every schema and regex has become EBNF of our own.

#include "runtime/grammar/spelling.h"

namespace troupe::grammar {

struct Content {
  enum class Kind { schema, json_object, regex, choice, grammar, structural_tag };
  Kind kind = Kind::schema;
  std::string text;
  std::vector<std::string> choices;
  Whitespace whitespace;
  std::string field;  // for a refusal to name
};

struct Thinking {
  const ThinkingForm* form = nullptr;  // null: there is none
  bool begun = false;                  // by the prompt
  std::optional<int> max_tokens;
};

struct Calls {
  const CallForm* form = nullptr;
  Json tools = Json::array();  // as in OpenAI's chat completions; empty: there are no calls
  bool required = false;
  std::string only_tool;
  bool several = true;
};

struct AnswerShape {
  std::optional<Content> content;
  Thinking thinking;
  Calls calls;
  bool has_headers = false;  // Harmony's
};

// Whether the calls must be well-formed and fit their tools' schemas.
bool binds_calls(const AnswerShape& shape);

// Empty if the answer is free. Refuses, by its field, what can't be enforced within the limits.
std::string answer_grammar(const AnswerShape& shape);

}  // namespace troupe::grammar
