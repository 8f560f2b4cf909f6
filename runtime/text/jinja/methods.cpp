#include <algorithm>
#include <map>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::jinja {
namespace {

using Method = Value (*)(const Value& self, const Arguments&);
using Methods = std::map<std::string_view, Method>;
constexpr size_t kNowhere = std::string::npos;

std::string_view characters_of(const Value& self) {
  Budget::spend_on_characters(self.string().size());
  return self.string();
}

size_t search(std::string_view text, std::string_view needle, size_t from = 0) {
  const size_t found = unicode::find(text, needle, from);
  Budget::spend(1 + (std::min(found, text.size()) - from + needle.size()) / 32);
  return found;
}

template <bool kStart, bool kEnd>
Value strip(const Value& self, const Arguments& arguments) {
  const Value characters = arguments.get(0, "chars", nullptr);
  const auto unwanted = [&](char32_t character) {
    Budget::spend();
    std::string needle;
    unicode::append(needle, character);
    return characters.is(Type::none) ? is_python_space(character)
                                     : search(characters.string(), needle) != kNowhere;
  };
  std::string_view text = self.string();
  if (kStart) text = unicode::trim_start(text, unwanted);
  return kEnd ? unicode::trim_end(text, unwanted) : text;
}

Value split_at_spaces(std::string_view text, int64_t splits) {
  Items parts;
  while (!(text = unicode::trim_start(text, is_python_space)).empty()) {
    const auto in_word = [](char32_t character) { return !is_python_space(character); };
    const size_t rest = splits == std::ssize(parts) ? 0 : unicode::trim_start(text, in_word).size();
    append_item(parts, text.substr(0, text.size() - rest));
    text.remove_prefix(text.size() - rest);
  }
  return parts;
}

Value split(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep", nullptr);
  const int64_t splits = arguments.get(1, "maxsplit", -1).integer();
  if (separator.is(Type::none)) return split_at_spaces(characters_of(self), splits);
  if (separator.string().empty()) refuse("a separator can't be empty");
  Items parts;
  std::string_view text = self.string();
  for (size_t at = 0; splits != std::ssize(parts) && (at = search(text, separator.string())) != kNowhere;) {
    append_item(parts, text.substr(0, at));
    text.remove_prefix(at + separator.string().size());
  }
  append_item(parts, text);
  return parts;
}

Value reversed(const Value& sequence) { return slice(sequence, nullptr, nullptr, -1); }

Value split_from_right(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep", nullptr);
  const Value parts =
      split(reversed(self),
            {{separator.is(Type::none) ? separator : reversed(separator), arguments.get(1, "maxsplit", -1)}});
  Items restored;
  for (const Value& part : parts.items()) append_item(restored, reversed(part));
  return reversed(restored);
}

Value split_lines(const Value& self, const Arguments& arguments) {
  const bool keep_ends = arguments.get(0, "keepends").truthy();
  Items lines;
  for (std::string_view text = characters_of(self); !text.empty();) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const size_t next = std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size());
    append_item(lines, text.substr(0, keep_ends ? next : end));
    text.remove_prefix(next);
  }
  return lines;
}

Value join(const Value& self, const Arguments& arguments) {
  const Value parts = to_list(arguments.get(0, ""));
  std::string text;
  for (const Value& part : parts.items()) {
    if (&part != parts.items().data()) append_text(text, self);
    append_text(text, part);
  }
  return text;
}

Value replace(const Value& self, const Arguments& arguments) {
  return join(arguments.get(1, "new"),
              {{split(self, {{arguments.get(0, "old"), arguments.get(2, "count", -1)}})}});
}

template <bool kAtStart>
Value has_affix(const Value& self, const Arguments& arguments) {
  const Value affixes = arguments.get(0, "");
  const Value whole = arguments.positional.size() > 1
                          ? slice(self, arguments.get(1, ""), arguments.get(2, "", nullptr), nullptr)
                          : self;
  const auto matches = [&](const Value& affix) {
    Budget::spend_on_bytes(affix.string().size());
    return kAtStart ? whole.string().starts_with(affix.string()) : whole.string().ends_with(affix.string());
  };
  return affixes.has_items() ? std::ranges::any_of(affixes.items(), matches) : matches(affixes);
}

Value find_text(const Value& self, const Arguments& arguments) {
  const std::string_view text = characters_of(self);
  const size_t from = slice(self, nullptr, arguments.get(1, "", 0), nullptr).string().size();
  const size_t found = search(text, arguments.get(0, "").string(), from);
  return found == kNowhere ? Value(-1) : Value(unicode::length(text.substr(0, found)));
}

Value capitalize(const Value& self, const Arguments&) {
  const std::string_view text = characters_of(self);
  size_t first = 0;
  if (!text.empty()) unicode::next(text, first);
  return unicode::to_upper(text.substr(0, first)) + unicode::to_lower(text.substr(first));
}

Value title(const Value& self, const Arguments&) {
  const std::string_view text = characters_of(self);
  std::string result;
  bool in_word = false;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    const bool letter = unicode::is_letter(unicode::next(text, end));
    result += (std::exchange(in_word, letter) ? unicode::to_lower
                                              : unicode::to_upper)(text.substr(begin, end - begin));
  }
  return result;
}

Value format_braces(const Value& self, const Arguments& arguments) {
  const std::string_view format = characters_of(self);
  std::string text;
  for (size_t i = 0, next = 0; i < format.size(); ++i) {
    if (format.substr(i, 2) == "{{" || format.substr(i, 2) == "}}") {
      text += format[i++];
    } else if (format[i] != '{') {
      text += format[i];
    } else {
      const size_t end = format.find('}', i);
      const std::string_view field = format.substr(i + 1, end - i - 1);
      const bool numbered = field.size() == 1 && std::isdigit(field[0]);
      const Value value = arguments.get(field.empty() ? next++ : numbered ? field[0] - '0' : kNowhere, field);
      if (end == kNowhere || value.is(Type::undefined)) refuse("format can't fill in '{:.100}'", field);
      append_text(text, value);
      i = end;
    }
  }
  return text;
}

template <Value (*kPick)(const Value& key, const Value& value)>
Value map_entries(const Value& self, const Arguments&) {
  Items items;
  for (const auto& [key, value] : self.entries()) append_item(items, kPick(key, value));
  return items;
}
Value pick_key(const Value& key, const Value&) { return key; }
Value pick_value(const Value&, const Value& value) { return value; }
Value pick_both(const Value& key, const Value& value) { return {Items{key, value}, Type::tuple}; }

const Methods kStringMethods = {
    {"strip", strip<true, true>},
    {"lstrip", strip<true, false>},
    {"rstrip", strip<false, true>},
    {"split", split},
    {"rsplit", split_from_right},
    {"splitlines", split_lines},
    {"join", join},
    {"replace", replace},
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"find", find_text},
    {"capitalize", capitalize},
    {"title", title},
    {"format", format_braces},
    {"lower",
     [](const Value& self, const Arguments&) -> Value { return unicode::to_lower(characters_of(self)); }},
    {"upper",
     [](const Value& self, const Arguments&) -> Value { return unicode::to_upper(characters_of(self)); }},
    {"count",
     [](const Value& self, const Arguments& arguments) -> Value {
       return length(split(self, {{arguments.get(0, "")}})) - 1;
     }},
};

const Methods kDictMethods = {
    {"items", map_entries<pick_both>},
    {"keys", map_entries<pick_key>},
    {"values", map_entries<pick_value>},
    {"get",
     [](const Value& self, const Arguments& arguments) {
       const Value* found = find_entry(self.entries(), arguments.get(0, ""));
       return found ? *found : arguments.get(1, "", nullptr);
     }},
};

}  // namespace

Value find_method(const Value& owner, const Value& name) {
  if (!owner.is(Type::string) && !owner.is(Type::dict)) return Value::undefined(name);
  const Methods& methods = owner.is(Type::string) ? kStringMethods : kDictMethods;
  const auto found = methods.find(name.string());
  if (found == methods.end()) return Value::undefined(name);
  return Value::function(
      [owner, method = found->second](const Arguments& arguments) { return method(owner, arguments); },
      owner);
}

Value call_method(const Value& owner, std::string_view name, const Arguments& arguments) {
  return (owner.is(Type::string) ? kStringMethods : kDictMethods).at(name)(owner, arguments);
}

Value format_percent(std::string_view format, const Value& values) {
  Budget::spend_on_characters(format.size());
  const Value list = values.is(Type::tuple) ? values : Value(Items{values});
  std::string text;
  for (size_t i = 0, next = 0; i < format.size(); ++i) {
    const std::string_view code = format.substr(i, 2);
    if (format[i] != '%' || code == "%%") {
      text += format[i];
    } else if (next == list.items().size() || (code != "%s" && code != "%d" && code != "%r")) {
      refuse("a format takes only %s, %d and %r, each with a value");
    } else {
      const Value& value = list.items()[next++];
      append_text(text, code == "%r"   ? to_repr(value)
                        : code == "%d" ? apply_filter("int", value, {})
                                       : value);
    }
    if (format[i] == '%') ++i;
  }
  return text;
}

bool is_python_space(char32_t character) {
  return unicode::is_space(character) || (character >= 0x1C && character <= 0x1F);
}

}  // namespace troupe::jinja
