#include "runtime/calls/call_parser.h"

#include "runtime/common/json.h"

namespace troupe {
namespace {

constexpr size_t kMaxToolNameBytes = 1024;

bool at_object(Scanner& text) {
  text.skip_any();
  return text.peek() == '{';
}

// A model may end its turn without the last tag.
bool take_ending(Scanner& text, std::string_view ending) {
  if (text.take_loosely(ending)) return true;
  const std::string_view rest = text.rest();
  if (!text.complete() || rest.find_first_not_of(kBlanks) != std::string_view::npos) return false;
  text.skip_any();
  return true;
}

std::optional<std::string> read_string(Scanner& text) {
  std::string json;
  text.skip_any();
  if (text.peek() != '"' || !read_json(text, json)) return std::nullopt;
  return Json::parse(json).get<std::string>();
}

bool parse_object_call(Scanner& text, std::vector<ToolCall>& calls) {
  std::optional<std::string> name, arguments;
  int others = 0;
  bool valid = text.take_loosely("{");
  while (valid) {
    const std::optional<std::string> key = read_string(text);
    if (!key || !text.take_loosely(":")) {
      valid = false;
    } else if (key == "name" && !name) {
      valid = (name = read_string(text)).has_value();
    } else if ((key == "arguments" || key == "parameters") && !arguments) {
      valid = at_object(text) && read_json(text, arguments.emplace());
    } else {
      std::string unused;
      valid = read_json(text, unused);
      ++others;
    }
    if (valid && !text.take_loosely(",")) break;
  }
  valid = valid && text.take_loosely("}") && name;
  // An object with a name and other members, but no arguments, is just an answer in JSON.
  if (valid && !arguments && others == 0) arguments = "{}";
  if (name && arguments) calls.push_back({*name, *arguments});
  return valid && arguments;
}

// Harmony's recipient may stand before or after the channel.
std::string_view read_harmony_name(Scanner& text) {
  Scanner header(text.until(harmony::kBody), true);
  header.until(harmony::kRecipient);
  return text.take(harmony::kBody) && header.take(harmony::kRecipient) ? header.until_any(" <") : "";
}

std::string_view read_name(const CallForm& form, Scanner& text) {
  if (&form == harmony::kCalls) return read_harmony_name(text);
  if (!text.take_loosely(form.begin)) return "";
  text.skip_any();
  const std::string_view name = text.until_any("<>[]{} \t\r\n");
  if (text.take("[CALL_ID]")) text.until_any("[");
  return text.take_loosely(form.middle) ? name : "";
}

bool parse_named_call(const CallForm& form, Scanner& text, const FindTextParameters& texts,
                      std::vector<ToolCall>& calls) {
  const std::string name(read_name(form, text));
  if (name.empty() || name.size() > kMaxToolNameBytes || (form.notation != Notation::xml && !at_object(text)))
    return false;
  std::string& json = calls.emplace_back(ToolCall{name}).arguments;
  // The arguments in XML end with the first line of the form's ending.
  if (form.notation == Notation::xml)
    return read_xml(text, texts(name), json) && take_ending(text, form.end.substr(form.end.find('\n')));
  return (form.notation == Notation::gemma ? read_gemma(text, json) : read_json(text, json)) &&
         take_ending(text, form.end);
}

}  // namespace

bool parse_calls(const CallForm& form, Scanner& text, const FindTextParameters& texts,
                 std::vector<ToolCall>& calls) {
  if (!form.is_one_object()) return parse_named_call(form, text, texts, calls);
  if (form.trigger.empty()) {
    text.take_loosely("<|python_tag|>");
    do {
      if (!parse_object_call(text, calls)) return false;
      text.skip_any(" \t\r\n;");
    } while (text.peek());
    return !text.starved();
  }
  if (!text.take(form.trigger)) return false;
  if (form.opening.empty()) return parse_object_call(text, calls) && take_ending(text, form.end.substr(1));
  if (!text.take_loosely(form.opening.substr(form.trigger.size()))) return false;
  do {
    if (!parse_object_call(text, calls)) return false;
  } while (text.take_loosely(form.separator));
  return take_ending(text, form.closing);
}

}  // namespace troupe
