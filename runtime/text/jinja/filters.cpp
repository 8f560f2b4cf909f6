#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"

namespace troupe::jinja {
namespace {

using Filter = Value (*)(const Value& subject, const Arguments&);

Value as_string(const Value& value) { return value.is(Type::string) ? value : Value(to_text(value)); }

Arguments after(const Arguments& arguments, size_t count) {
  const Items& all = arguments.positional;
  Budget::spend(all.size() + arguments.named.size());
  return {{all.begin() + std::min(count, all.size()), all.end()}, arguments.named};
}

// Follows a path such as "function.name". No path gives the value itself.
Value follow(Value value, const Value& path) {
  if (!path.is(Type::string)) return path.is_integral() ? get_item(value, path) : value;
  const Value keys = call_method(path, "split", {{"."}});
  for (const Value& key : keys.items()) value = get_item(value, apply_filter("int", key, {{key}}));
  return value;
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  const Value list = subject.truthy() ? to_list(subject) : Items{};
  const Value test = arguments.get(kByAttribute, "");
  const Arguments test_arguments = after(arguments, kByAttribute + 1);
  Items kept;
  for (const Value& item : list.items()) {
    Budget::spend();
    const Value tested = kByAttribute ? follow(item, arguments.get(0, "")) : item;
    const bool passes = test.truthy() ? apply_test(test.string(), tested, test_arguments) : tested.truthy();
    if (passes == kKeep) append_item(kept, item);
  }
  return {std::move(kept), Type::generator};
}

Value map_items(const Value& subject, const Arguments& arguments) {
  const Value list = subject.truthy() ? to_list(subject) : Items{};
  const Arguments rest = after(arguments, 1);
  Items mapped;
  for (const Value& item : list.items()) {
    if (arguments.positional.empty()) {
      const Value found = follow(item, arguments.get(0, "attribute"));
      append_item(mapped, found.is(Type::undefined) ? arguments.get(1, "default", found) : found);
    } else if (const std::string& filter = arguments.positional[0].string(); filter != "map") {
      append_item(mapped, apply_filter(filter, item, rest));
    } else {
      refuse("map can't apply map");
    }
  }
  return {std::move(mapped), Type::generator};
}

Value attributes_of(const Value& subject, const Value& path) {
  return map_items(subject, {{}, {{"attribute", path}}});
}

// Pairs of a key to sort or compare by, and its item. `position` is that of the argument case_sensitive.
Entries keyed(const Value& subject, const Arguments& arguments, size_t position) {
  const bool case_sensitive = arguments.get(position, "case_sensitive").truthy();
  const Value path = arguments.get(position + 1, "attribute");
  const Value list = to_list(subject);
  Budget::spend(list.items().size());
  Budget::check_room(4 * list.items().size() * sizeof(Value));
  Entries entries;
  for (const Value& item : list.items()) {
    const Value key = follow(item, path);
    entries.emplace_back(key.is(Type::string) && !case_sensitive ? call_method(key, "lower") : key, item);
  }
  return entries;
}

Value sort_items(const Value& subject, const Arguments& arguments) {
  Entries entries = keyed(subject, arguments, 1);
  const bool reverse = arguments.get(0, "reverse").truthy();
  std::ranges::stable_sort(entries, [&](const auto& a, const auto& b) {
    return reverse ? less(b.first, a.first) : less(a.first, b.first);
  });
  return call_method(std::move(entries), "values");
}

Value entry_pairs(const Value& subject, const Arguments&) {
  if (subject.is(Type::undefined)) return Items{};
  if (!subject.is(Type::dict)) subject.mismatch("a dict");
  return call_method(subject, "items");
}

Value sort_dict(const Value& subject, const Arguments& arguments) {
  const int column = equal(arguments.get(1, "by"), "value");
  return sort_items(entry_pairs(subject, {}),
                    {{arguments.get(2, "reverse"), arguments.get(0, "case_sensitive"), column}});
}

Value unique_items(const Value& subject, const Arguments& arguments) {
  Entries seen;
  for (const auto& entry : keyed(subject, arguments, 0)) {
    if (!find_entry(seen, entry.first)) seen.push_back(entry);
  }
  return call_method(std::move(seen), "values");
}

template <bool kLargest>
Value extreme(const Value& subject, const Arguments& arguments) {
  return get_item(
      sort_items(subject, {{kLargest, arguments.get(0, "case_sensitive"), arguments.get(1, "attribute")}}),
      0);
}

Value sum_items(const Value& subject, const Arguments& arguments) {
  const Value terms = attributes_of(subject, arguments.get(0, "attribute"));
  Value sum = arguments.get(1, "start", 0);
  for (const Value& term : terms.items()) sum = arithmetic("+", sum, term);
  return sum;
}

Value indent_lines(const Value& subject, const Arguments& arguments) {
  const Value width = arguments.get(0, "width", 4);
  const Value indent = width.is(Type::string) ? width : arithmetic("*", " ", width);
  const Value lines = call_method(subject.string() + "\n", "splitlines");
  std::string text;
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) text += '\n';
    if (first ? arguments.get(1, "first").truthy() : line.truthy() || arguments.get(2, "blank").truthy()) {
      append_text(text, indent);
    }
    append_text(text, line);
  }
  return text;
}

Value escape_html(const Value& subject, const Arguments&) {
  Value text = as_string(subject);
  for (const auto& [from, to] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&#34;"}, {"'", "&#39;"}}) {
    text = call_method(text, "replace", {{from, to}});
  }
  return text;
}

// Unlike Python's title(), a word starts only after white space, a hyphen or an opening bracket.
Value title_words(const Value& subject, const Arguments&) {
  const std::string text = to_text(subject);
  std::string result;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = std::min(text.find_first_of(" \t\r\n-({[<", begin), text.size() - 1) + 1;
    append_text(result, call_method(text.substr(begin, end - begin), "capitalize"));
  }
  return result;
}

std::optional<double> parse_number(const Value& value) {
  if (value.is_number()) return value.real();
  if (!value.is(Type::string)) return std::nullopt;
  const Value text = call_method(value, "strip");
  const char* end = text.string().data() + text.string().size();
  Budget::spend_on_characters(text.string().size());
  double number = 0;
  const auto result = std::from_chars(text.string().data(), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

Value to_integer(const Value& subject, const Arguments& arguments) {
  if (subject.is_integral()) return subject.integer();
  const auto number = parse_number(subject);
  return number && std::abs(*number) < 0x1p62 ? static_cast<int64_t>(*number)
                                              : arguments.get(0, "default", 0);
}

Value to_real(const Value& subject, const Arguments& arguments) {
  const auto number = parse_number(subject);
  return number ? *number : arguments.get(0, "default", 0.0);
}

Value round_number(const Value& subject, const Arguments& arguments) {
  const double scale = std::pow(10.0, arguments.get(0, "precision", 0).real());
  const Value method = arguments.get(1, "method", "common");
  const double scaled = subject.real() * scale;
  if (method.string() == "ceil") return std::ceil(scaled) / scale;
  if (method.string() == "floor") return std::floor(scaled) / scale;
  const double rounded = std::nearbyint(scaled) / scale;
  return subject.is_integral() ? to_integer(rounded, {}) : rounded;
}

Value with_default(const Value& subject, const Arguments& arguments) {
  const bool missing =
      subject.is(Type::undefined) || (arguments.get(1, "boolean").truthy() && !subject.truthy());
  return missing ? arguments.get(0, "default_value", "") : subject;
}

Value count_items(const Value& subject, const Arguments&) { return length(subject); }

const std::map<std::string_view, Filter> kFilters = {
    {"count", count_items},
    {"d", with_default},
    {"default", with_default},
    {"dictsort", sort_dict},
    {"e", escape_html},
    {"escape", escape_html},
    {"float", to_real},
    {"indent", indent_lines},
    {"int", to_integer},
    {"items", entry_pairs},
    {"length", count_items},
    {"map", map_items},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"round", round_number},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort_items},
    {"sum", sum_items},
    {"title", title_words},
    {"unique", unique_items},
    {"abs", [](const Value& x, const Arguments&) { return less(x, 0) ? arithmetic("-", 0, x) : x; }},
    {"first", [](const Value& x, const Arguments&) { return get_item(to_list(x), 0); }},
    {"last", [](const Value& x, const Arguments&) { return get_item(to_list(x), -1); }},
    {"list", [](const Value& x, const Arguments&) { return Value(to_list(x).items()); }},
    {"safe", [](const Value& x, const Arguments&) { return as_string(x); }},
    {"string", [](const Value& x, const Arguments&) { return as_string(x); }},
    {"tojson", [](const Value& x, const Arguments& options) { return Value(to_json(x, options)); }},
    {"trim",
     [](const Value& x, const Arguments& chars) { return call_method(as_string(x), "strip", chars); }},
    {"reverse",
     [](const Value& x, const Arguments&) {
       return slice(x.is(Type::string) ? x : to_list(x), nullptr, nullptr, -1);
     }},
    {"format",
     [](const Value& x, const Arguments& values) {
       return format_percent(to_text(x), {values.positional, Type::tuple});
     }},
    {"join",
     [](const Value& x, const Arguments& arguments) {
       return call_method(as_string(arguments.get(0, "d")), "join",
                          {{attributes_of(to_list(x), arguments.get(1, "attribute"))}});
     }},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const auto found = kFilters.find(name); found != kFilters.end())
    return found->second(subject, arguments);
  if (name == "capitalize" || name == "lower" || name == "upper" || name == "replace") {
    return call_method(as_string(subject), name, arguments);
  }
  refuse("the filter '{:.100}' is not supported", name);
}

}  // namespace troupe::jinja
