#include "runtime/grammar/answer_grammar.h"

#include <fmt/format.h>

#include "runtime/common/error.h"
#include "runtime/grammar/schema.h"
#include "runtime/grammar/schema_grammar.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::grammar {
namespace {

const Json kAnyObject = {{"type", "object"}};
constexpr int64_t kStepsOfLooseTool = 2'000'000;

Json ebnf(const std::string& text) { return {{"type", "grammar"}, {"grammar", text}}; }
Json fixed_text(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json wrapped(const char* type, Json content) { return {{"type", type}, {"content", std::move(content)}}; }
Json any_text(std::vector<std::string_view> excludes) {
  return {{"type", "any_text"}, {"excludes", excludes}};
}

Json joined(const char* type, Json::array_t elements) {
  std::erase(elements, fixed_text(""));
  return elements.size() == 1 ? std::move(elements[0])
                              : Json{{"type", type}, {"elements", std::move(elements)}};
}

// Runs `work`, and names the field and the subject in whatever it throws.
template <class Work>
Json blaming(const std::string& field, std::string_view subject, Work work) try {
  return work();
} catch (const Error& error) {
  // The message may quote input that was cut in the middle of a character.
  std::string message = fmt::format("{}: {}", subject, error.what());
  throw Error(error.kind(), unicode::take_finished(message), field);
}

std::string regex_grammar(std::string_view pattern) {
  Rules rules;
  const Term root = rules.texts(whole_match(pattern));
  if (!root) refuse("no text matches it");
  return rules.with_root(*root);
}

// A caller's own grammar: EBNF if it has ::=, and otherwise Lark.
Json own_grammar(const std::string& text) {
  if (text.find("%json") != std::string::npos)
    refuse("%json is not supported, since it would drop keywords; use a structural tag");
  if (text.find("::=") != std::string::npos) return ebnf(text);
  return {{"type", "grammar"}, {"grammar", text}, {"syntax", "lark"}};
}

// Puts our own EBNF in place of each schema and regex.
void screen_format(Json& format, const Whitespace& whitespace) {
  spend(20);
  if (format.is_array()) {
    for (Json& item : format) screen_format(item, whitespace);
    return;
  }
  const auto field = [&](const char* name) -> const Json& {
    static const Json kAbsent;
    const Json* value = member(format, name);
    return value ? *value : kAbsent;
  };
  const Json& type = field("type");
  if (type == "regex" && field("pattern").is_string()) {
    format = ebnf(regex_grammar(field("pattern").get<std::string>()));
  } else if (type == "grammar" && field("grammar").is_string()) {
    format = own_grammar(field("grammar").get<std::string>());
  } else if (type == "json_schema" || type == "qwen_xml_parameter") {
    const Json style = type != "json_schema"      ? "qwen_xml"
                       : field("style").is_null() ? "json"
                                                  : field("style");
    if (style != "json" && style != "qwen_xml" && style != "gemma")
      refuse("style must be json, qwen_xml or gemma");
    for (const char* option : {"any_order", "max_whitespace_cnt", "excludes"}) {
      if (!field(option).empty() && field(option) != false) refuse("{} is not supported", option);
    }
    const Notation notation = style == "json"    ? Notation::json
                              : style == "gemma" ? Notation::gemma
                                                 : Notation::xml;
    format = ebnf(schema_grammar(field("json_schema"), notation, whitespace));
  } else {
    for (const char* inner : {"content", "elements", "tags", "rules"}) {
      if (member(format, inner)) screen_format(format[inner], whitespace);
    }
  }
}

Json structural_format(const std::string& text, const Whitespace& whitespace) {
  Json tag = parse_json(text, "it");
  if (member(tag, "format")) {
    screen_format(tag["format"], whitespace);
    return std::move(tag["format"]);
  }
  // The older shape, which vLLM takes too.
  const Json* structures = member(tag, "structures");
  if (!structures || !structures->is_array() || !member(tag, "triggers"))
    refuse("it needs a format, or structures and triggers");
  Json tags = Json::array();
  for (const Json& each : *structures) {
    if (!member(each, "begin") || !member(each, "schema") || !member(each, "end"))
      refuse("each of its structures needs begin, schema and end");
    const Json content = ebnf(schema_grammar(each["schema"], Notation::json, whitespace));
    tags.push_back({{"type", "tag"}, {"begin", each["begin"]}, {"content", content}, {"end", each["end"]}});
  }
  return {{"type", "triggered_tags"}, {"triggers", tag["triggers"]}, {"tags", std::move(tags)}};
}

Json content_format(const Content& content) {
  using Kind = Content::Kind;
  if (!unicode::is_valid(content.text) || !unicode::is_valid(content.whitespace.pattern) ||
      !std::ranges::all_of(content.choices, unicode::is_valid))
    refuse("it is not valid UTF-8");
  if (content.kind == Kind::regex) return ebnf(regex_grammar(content.text));
  if (content.kind == Kind::grammar) return own_grammar(content.text);
  if (content.kind == Kind::structural_tag) return structural_format(content.text, content.whitespace);
  if (content.kind != Kind::choice) {
    const Json schema = content.kind == Kind::schema ? parse_json(content.text, "it") : kAnyObject;
    return ebnf(schema_grammar(schema, Notation::json, content.whitespace));
  }
  if (content.choices.empty()) refuse("it needs at least one choice");
  std::vector<std::string> choices;
  std::ranges::transform(content.choices, std::back_inserter(choices), literal);
  return ebnf(fmt::format("root ::= {}", fmt::join(choices, " | ")));
}

const Json& function_of(const Json& tool) {
  const Json* function = member(tool, "function");
  return function ? *function : tool;
}

bool is_strict(const Json& tool) {
  const Json* strict = member(function_of(tool), "strict");
  return strict && *strict == true;
}

// The format of one tool's call, from its name to its end.
Json call_format(const Calls& calls, const std::string& name, const Json& tool) {
  const CallForm& form = *calls.form;
  if (name.empty() || name.find_first_of("<>[]{}\"\\ \t\r\n") != std::string::npos ||
      Json(name).dump() != '"' + name + '"')
    refuse("its name can't be written in a call");
  const Json* listed = member(function_of(tool), "parameters");
  const bool has_none = !listed || listed->empty();
  const Json schema = has_none ? Json{{"properties", Json::object()}} : *listed;
  const bool binds = calls.required || is_strict(tool);
  std::string arguments;
  try {
    const auto share = binds ? nullptr : std::make_unique<Effort>(kStepsOfLooseTool);
    arguments = schema_grammar(schema, form.notation, {}, /*arguments=*/true);
  } catch (const Error&) {
    // A tool that is not strict may get any object, so its schema must not fail the whole request.
    if (binds) throw;
    arguments = schema_grammar(kAnyObject, form.notation, {});
  }
  return joined("sequence",
                {fixed_text(name + std::string(form.middle)), ebnf(arguments), fixed_text(form.end)});
}

// All the calls, but for their trigger.
Json calls_format(const Calls& calls) {
  Json::array_t each;
  size_t bytes = 0;
  for (const Json& tool : calls.tools) {
    const Json* named = member(function_of(tool), "name");
    const std::string name = named && named->is_string() ? named->get<std::string>() : "";
    if (!calls.only_tool.empty() && name != calls.only_tool) continue;
    each.push_back(blaming("tools", fmt::format("the tool {:.100}", name), [&] {
      Json call = call_format(calls, name, tool);
      if ((bytes += call.dump().size()) > kMaxGrammarBytes / 2)
        refuse("the tools' grammars are too large together");
      return call;
    }));
  }
  if (each.empty()) throw Error(ErrorKind::invalid, "tool_choice names none of the tools", "tool_choice");
  const CallForm& form = *calls.form;
  const Json call = joined("or", std::move(each));
  const std::string first = std::string(form.opening).append(form.begin).substr(form.trigger.size());
  const std::string next = std::string(form.separator).append(form.begin);
  // Harmony ends its turn after a call.
  const bool several = calls.several && calls.only_tool.empty() && &form != harmony::kCalls;
  const Json more = several ? wrapped("star", joined("sequence", {fixed_text(next), call})) : fixed_text("");
  return joined("sequence", {fixed_text(first), call, more, fixed_text(form.closing)});
}

// Text that has no thinking of its own, and that calls may end.
Json free_format(const AnswerShape& shape, const std::optional<Json>& calls) {
  std::vector<std::string_view> excludes;
  if (shape.thinking.form) excludes.push_back(shape.thinking.form->open);
  if (shape.has_headers) return any_text({harmony::kChannel, harmony::kThinking->close});
  if (!calls) return any_text(excludes);
  const std::string_view trigger = shape.calls.form->trigger;
  if (!trigger.empty()) {
    return {{"type", "dispatch"},
            {"rules", Json::array({Json::array({trigger, *calls})})},
            {"loop", false},
            {"excludes", excludes}};
  }
  return joined("or", {*calls, joined("sequence", {ebnf(R"(root ::= [^{< \t\r\n])"), any_text(excludes)})});
}

Json thinking_format(const Thinking& thinking) {
  if (!thinking.form) return fixed_text("");
  Json thoughts = any_text({thinking.form->close});
  if (thinking.max_tokens) thoughts["max_tokens"] = *thinking.max_tokens;
  const Json after =
      thinking.form == harmony::kThinking ? fixed_text(harmony::kNextMessage) : ebnf(R"(root ::= "\n"{0,2})");
  Json all = joined("sequence", {fixed_text(thinking.begun ? "" : thinking.form->open), std::move(thoughts),
                                 fixed_text(thinking.form->close), after});
  return thinking.begun ? std::move(all) : wrapped("optional", std::move(all));
}

}  // namespace

bool binds_calls(const AnswerShape& shape) {
  const Calls& calls = shape.calls;
  return !calls.tools.empty() && (calls.required || std::ranges::any_of(calls.tools, is_strict));
}

std::string answer_grammar(const AnswerShape& shape) {
  const Effort effort;
  const bool has_budget = shape.thinking.form && shape.thinking.max_tokens;
  if (!shape.content && !binds_calls(shape) && !has_budget) return {};
  std::optional<Json> calls;
  if (binds_calls(shape) || (shape.content && !shape.calls.tools.empty())) calls = calls_format(shape.calls);

  Json::array_t ways;
  if (calls && (shape.calls.required || shape.content || shape.has_headers))
    ways.push_back(joined("sequence", {fixed_text(shape.calls.form->trigger), *calls}));
  // A faulty schema is refused even where a forced call leaves no place for content.
  const std::optional<Content>& content = shape.content;
  Json body =
      content ? blaming(content->field, content->field, [&] { return content_format(*content); }) : Json();
  if (!shape.calls.required) {
    if (!content) body = free_format(shape, calls);
    const bool any_message = !content && !calls && shape.has_headers;
    ways.push_back(any_message ? any_text({harmony::kThinking->open})
                               : joined("sequence", {fixed_text(shape.has_headers ? harmony::kFinal : ""),
                                                     std::move(body)}));
  }
  const Json format = joined("sequence", {thinking_format(shape.thinking), joined("or", std::move(ways))});
  std::string text = Json{{"type", "structural_tag"}, {"format", format}}.dump();
  if (text.size() > 2 * kMaxGrammarBytes) {
    throw Error(ErrorKind::invalid,
                fmt::format("the answer's grammar would have over {} bytes", 2 * kMaxGrammarBytes),
                shape.content ? shape.content->field : "tools");
  }
  return text;
}

}  // namespace troupe::grammar
