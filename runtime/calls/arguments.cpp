#include "runtime/calls/arguments.h"

#include "runtime/calls/forms.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

// The text as a JSON string without its closing quote, so that more can be streamed.
std::string open_string(std::string_view text) {
  std::string json = Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
  json.pop_back();
  return json;
}

bool at_quote_or_bracket(const Scanner& text) { return text.rest().substr(0, 1).find_first_of("[{\"") == 0; }

// A number, a boolean or null. Templates print those as Python does, and models follow them.
std::optional<std::string> scalar(std::string_view word) {
  word = word.substr(0, word.find_last_not_of(kBlanks) + 1);
  if (word == "True" || word == "False") return word[0] == 'T' ? "true" : "false";
  if (word == "None") return "null";
  if (word.find_first_of("[{\"") != std::string_view::npos || !Json::accept(word)) return std::nullopt;
  return std::string(word);
}

bool gemma_value(Scanner& text, std::string& json, int depth) {
  if (text.take_loosely(kGemmaQuote)) {
    json += open_string(text.until(kGemmaQuote));
    if (!text.take(kGemmaQuote)) return false;
    json += '"';
    return true;
  }
  text.skip_any();
  const bool object = text.take("{");
  if (!object && !text.take("[")) {
    const std::optional<std::string> value = scalar(text.until_any(",}]"));
    if (!value || text.starved()) return false;
    json += *value;
    return true;
  }
  if (depth == kMaxJsonDepth) return false;
  json += object ? '{' : '[';
  for (bool first = true; !text.take_loosely(object ? "}" : "]"); first = false) {
    if (text.starved() || (!first && !text.take_loosely(","))) return false;
    if (!first) json += ',';
    if (object) {
      const bool quoted = text.take_loosely(kGemmaQuote);
      text.skip_any();
      const std::string_view key = quoted ? text.until(kGemmaQuote) : text.until_any(":,{}[]<");
      if ((quoted && !text.take(kGemmaQuote)) || !text.take_loosely(":")) return false;
      json += open_string(key) + "\":";
    }
    if (!gemma_value(text, json, depth + 1)) return false;
  }
  json += object ? '}' : ']';
  return true;
}

// The line breaks on either side of a parameter's value are not part of it.
std::string_view xml_value(Scanner& text) {
  std::string_view value = text.until(kParameterEnd);
  if (value.ends_with('\n')) value.remove_suffix(1);
  return value;
}

bool xml_text(Scanner& text, bool nullable, std::string& json) {
  const std::string_view value = xml_value(text);
  const bool whole = text.take(kParameterEnd);
  if (nullable && (std::string_view("null").starts_with(value) && (!whole || value == "null"))) {
    if (whole) json += "null";
    return whole;
  }
  json += open_string(value) + (whole ? "\"" : "");
  return whole;
}

// It is JSON if it can be, and otherwise a string.
bool xml_other(Scanner& text, std::string& json) {
  Scanner attempt = text;
  attempt.skip_any();
  if (at_quote_or_bracket(attempt)) {
    std::string value;
    const bool valid = read_json(attempt, value) && attempt.take_loosely(kParameterEnd);
    if (valid) json += value;
    if (valid || attempt.starved()) {
      text = attempt;
      return valid;
    }
  }
  const std::string_view value = xml_value(text);
  if (!text.take(kParameterEnd)) return false;
  json += scalar(value).value_or(open_string(value) + '"');
  return true;
}

}  // namespace

bool read_json(Scanner& text, std::string& json) {
  text.skip_any();
  if (!text.peek()) return false;
  if (!at_quote_or_bracket(text)) {
    const std::string_view word = text.until_any(",}]");
    return !text.starved() && Json::accept(json = word);
  }
  const std::string_view start = text.rest();
  int depth = 0;
  bool quoted = false, escaped = false;
  while (const std::optional<char> next = text.peek()) {
    const char letter = *next;
    if (!quoted && (letter == '<' || letter == '\\')) return false;
    text.skip(1);
    if (quoted || kBlanks.find(letter) == std::string_view::npos) json += letter;
    if (std::exchange(escaped, false)) continue;
    escaped = quoted && letter == '\\';
    quoted ^= letter == '"';
    if (quoted) continue;
    depth += (letter == '{' || letter == '[') - (letter == '}' || letter == ']');
    if (depth > kMaxJsonDepth) return false;
    if (depth == 0) return Json::accept(start.substr(0, start.size() - text.rest().size()));
  }
  return false;
}

bool read_gemma(Scanner& text, std::string& json) { return gemma_value(text, json, 0); }

bool read_xml(Scanner& text, const TextParameters& texts, std::string& json) {
  json = "{";
  while (text.take_loosely(kParameterBegin)) {
    const std::string name(text.until_any(">\n"));
    if (!text.take(">")) return false;
    json += (json.size() > 1 ? "," : "") + open_string(name) + "\":";
    text.take("\n");
    const auto known = texts.find(name);
    if (text.starved() ||
        !(known == texts.end() ? xml_other(text, json) : xml_text(text, known->second, json)))
      return false;
  }
  if (!text.take_loosely("</function>")) return false;
  json += '}';
  return true;
}

}  // namespace troupe
