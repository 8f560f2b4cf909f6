#include "cluster/http/routes/tool_calls.h"

#include <utility>

#include "cluster/http/fields.h"
#include "runtime/common/error.h"

namespace troupe::http {
namespace {

constexpr std::string_view kOpenTag = "<tool_call>";
constexpr std::string_view kCloseTag = "</tool_call>";
constexpr std::string_view kPythonTag = "<|python_tag|>";
constexpr std::string_view kBlanks = " \t\r\n";

std::string_view skip_any(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

std::optional<ToolCall> parse_tool_call(std::string_view text) {
  try {
    Json call = parse_json(text, "a tool call");
    if (!call.is_object() || !call["name"].is_string()) return std::nullopt;
    const Json arguments = call.value("arguments", call.value("parameters", Json::object()));
    // An object with a name and other members, but no arguments, is just an answer in JSON.
    const bool has_arguments = call.contains("arguments") || call.contains("parameters");
    if (!arguments.is_object() || (!has_arguments && call.size() > 1)) return std::nullopt;
    return ToolCall{call["name"].get<std::string>(), dump(arguments)};
  } catch (const Error&) {
    return std::nullopt;
  }
}

// The length of the JSON object that `text` starts with; all of it if that never closes.
size_t object_length(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (quoted && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && text[i] == '{') {
      ++depth;
    } else if (!quoted && text[i] == '}' && --depth == 0) {
      return i + 1;
    }
  }
  return text.size();
}

// Empty unless the whole text is calls.
std::vector<ToolCall> parse_bare_calls(std::string_view text) {
  text = skip_any(text, kBlanks);
  if (text.starts_with(kPythonTag)) text.remove_prefix(kPythonTag.size());
  std::vector<ToolCall> calls;
  while (!(text = skip_any(text, " \t\r\n;")).empty()) {
    const size_t length = object_length(text);
    auto call = parse_tool_call(text.substr(0, length));
    if (!call) return {};
    calls.push_back(std::move(*call));
    text.remove_prefix(length);
  }
  return calls;
}

// Where the end of `text` might be the start of a tag, together with the blanks before it.
size_t start_of_possible_tag(std::string_view text) {
  const size_t bracket = text.rfind('<');
  if (bracket != std::string_view::npos && kOpenTag.starts_with(text.substr(bracket)))
    text = text.substr(0, bracket);
  return text.find_last_not_of(kBlanks) + 1;
}

}  // namespace

ToolCallParser::Output ToolCallParser::feed(std::string_view text, bool last) {
  held_ += text;
  if (!last && held_.size() < next_look_) return {};
  if (form_ == Form::unknown) choose_form(last);
  Output output;
  if (form_ == Form::bare_json && last) {
    output.calls = parse_bare_calls(held_);
    if (output.calls.empty()) form_ = Form::tagged;
  }
  if (form_ == Form::tagged) read_tagged(output, last);
  // Each look reads all that is held, so looking at every token of a long call would take quadratic time.
  next_look_ = held_.size() < 1024 ? 0 : held_.size() + held_.size() / 32;
  return output;
}

void ToolCallParser::choose_form(bool last) {
  const std::string_view start = skip_any(held_, kBlanks);
  if (start.starts_with('{') || start.starts_with(kPythonTag)) {
    form_ = Form::bare_json;
  } else if (last || !kPythonTag.starts_with(start)) {
    form_ = Form::tagged;
  }
}

void ToolCallParser::read_tagged(Output& output, bool last) {
  for (size_t open = held_.find(kOpenTag); open != std::string::npos; open = held_.find(kOpenTag)) {
    // The closing tag may also stand inside the call's strings, so look for it after the object.
    const size_t inside = open + kOpenTag.size();
    const size_t object_end = inside + object_length(std::string_view(held_).substr(inside));
    const size_t close = held_.find(kCloseTag, object_end);
    if (close == std::string::npos && !last) return;
    const size_t end = close == std::string::npos ? held_.size() : close + kCloseTag.size();
    if (auto call = parse_tool_call(std::string_view(held_).substr(inside, std::min(close, end) - inside))) {
      output.content += held_.substr(0, start_of_possible_tag(std::string_view(held_).substr(0, inside)));
      output.calls.push_back(std::move(*call));
      called_ = true;
    } else {
      output.content += held_.substr(0, end);
    }
    held_.erase(0, end);
  }
  const bool only_blanks = skip_any(held_, kBlanks).empty();
  const size_t free = last && !(called_ && only_blanks) ? held_.size() : start_of_possible_tag(held_);
  output.content += held_.substr(0, free);
  held_.erase(0, free);
}

}  // namespace troupe::http
