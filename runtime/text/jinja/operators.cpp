#include "runtime/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::jinja {
namespace {

bool contains(const Value& container, const Value& wanted) {
  if (container.is(Type::dict)) return find_entry(container.entries(), wanted) != nullptr;
  if (container.is(Type::string)) {
    Budget::spend(container.string().size() / 32);
    return unicode::find(container.string(), wanted.string()) != std::string::npos;
  }
  const Value list = to_list(container);
  return std::ranges::any_of(list.items(), [&](const Value& item) { return equal(item, wanted); });
}

Value repeat(const Value& sequence, int64_t times) {
  const size_t size = sequence.is(Type::string) ? sequence.string().size() : sequence.items().size();
  times = size == 0 ? 0 : std::clamp<int64_t>(times, 0, kMaxLiveBytes);
  if (sequence.is(Type::string)) {
    Budget::check_string(size * times);
    std::string text;
    Budget::spend_on_characters(times);
    text.reserve(size * times);
    while (times-- > 0) text += sequence.string();
    return text;
  }
  Budget::check_room(size * times * sizeof(Value));
  Items items;
  while (times-- > 0) {
    for (const Value& item : sequence.items()) append_item(items, item);
  }
  return {std::move(items), sequence.type()};
}

double real_arithmetic(std::string_view operation, double left, double right) {
  if (operation == "+") return left + right;
  if (operation == "-") return left - right;
  if (operation == "*") return left * right;
  if (operation == "**") return std::pow(left, right);
  if (right == 0) refuse("division by zero");
  if (operation == "/") return left / right;
  const double quotient = std::floor(left / right);
  return operation == "//" ? quotient : left - quotient * right;
}

Value integer_arithmetic(std::string_view operation, int64_t left, int64_t right) {
  const double estimate = real_arithmetic(operation, static_cast<double>(left), static_cast<double>(right));
  if (operation == "/" || (operation == "**" && right < 0)) return estimate;
  if (std::abs(estimate) > 0x1p62) refuse("an integer grows beyond 62 bits");
  if (operation == "+") return left + right;
  if (operation == "-") return left - right;
  if (operation == "*") return left * right;
  if (operation == "**")
    return static_cast<int64_t>(std::llround(std::pow(static_cast<long double>(left), right)));
  const int64_t remainder = right == -1 ? 0 : left % right;
  const bool rounds_down = remainder != 0 && (remainder < 0) != (right < 0);
  return operation == "//" ? left / right - rounds_down : remainder + (rounds_down ? right : 0);
}

Value loop_attribute(const Value& loop, const Value& name) {
  const std::string& key = name.string();
  const Items& items = loop.items();
  const size_t index = loop.index();
  if (key == "index0") return index;
  if (key == "index") return index + 1;
  if (key == "first") return index == 0;
  if (key == "last") return index + 1 == items.size();
  if (key == "length") return items.size();
  if (key == "revindex") return items.size() - index;
  if (key == "revindex0") return items.size() - index - 1;
  if (key == "previtem" && index > 0) return items[index - 1];
  if (key == "nextitem" && index + 1 < items.size()) return items[index + 1];
  if (key == "cycle") {
    return Value::function([index](const Arguments& choices) {
      return choices.get(index % std::max<size_t>(choices.positional.size(), 1), "");
    });
  }
  return Value::undefined(name);
}

// Where each character starts, and where the last one ends.
std::vector<uint32_t> character_offsets(std::string_view text) {
  Budget::spend(1 + text.size() / 16);
  std::vector<uint32_t> offsets;
  for (uint32_t i = 0; i <= text.size(); ++i) {
    if (i == text.size() || !unicode::is_continuation(text[i])) offsets.push_back(i);
  }
  return offsets;
}

// Calls `take` with each index of Python's slice.
void for_slice(int64_t size, const Value& start, const Value& stop, const Value& step,
               const std::function<void(size_t)>& take) {
  const int64_t stride = step.is(Type::none) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) refuse("a slice's step can't be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (given.is(Type::none)) return fallback;
    return std::clamp(given.integer() + (given.integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t end = bound(stop, stride > 0 ? highest : lowest);
  for (int64_t i = bound(start, stride > 0 ? lowest : highest); stride > 0 ? i < end : i > end; i += stride)
    take(i);
}

}  // namespace

bool equal(const Value& left, const Value& right) {
  Budget::spend();
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.type() != right.type()) return false;
  if (left.is(Type::string)) {
    Budget::spend(std::min(left.string().size(), right.string().size()) / 128);
    return left.string() == right.string();
  }
  if (left.has_items()) return std::ranges::equal(left.items(), right.items(), equal);
  if (left.is(Type::dict)) {
    return left.entries().size() == right.entries().size() &&
           std::ranges::all_of(left.entries(), [&](const auto& entry) {
             const Value* other = find_entry(right.entries(), entry.first);
             return other && equal(entry.second, *other);
           });
  }
  return !left.is(Type::function) && left.index() == right.index();
}

bool less(const Value& left, const Value& right) {
  Budget::spend();
  if (left.is(Type::string)) {
    Budget::spend(left.string().size() / 128);
    return left.string() < right.string();
  }
  if (left.has_items()) {
    const auto [mine, theirs] = std::ranges::mismatch(left.items(), right.items(), equal);
    return theirs != right.items().end() && (mine == left.items().end() || less(*mine, *theirs));
  }
  return left.is_integral() && right.is_integral() ? left.integer() < right.integer()
                                                   : left.real() < right.real();
}

bool compare(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "==") return equal(left, right);
  if (operation == "!=") return !equal(left, right);
  if (operation == "in") return contains(right, left);
  if (operation == "not in") return !contains(right, left);
  const bool strictly = operation[0] == '<' ? less(left, right) : less(right, left);
  return strictly || (operation.ends_with('=') && equal(left, right));
}

Value arithmetic(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "~") return to_text(left) + to_text(right);
  if (left.is(Type::string) && operation == "+") return left.string() + right.string();
  if (left.is(Type::string) && operation == "%") return format_percent(left.string(), right);
  if (left.has_items() && operation == "+") {
    Items items = left.items();
    for (const Value& item : right.items()) append_item(items, item);
    return {std::move(items), left.type()};
  }
  if (operation == "*") {
    if (left.is(Type::string) || left.has_items()) return repeat(left, right.integer());
    if (right.is(Type::string) || right.has_items()) return repeat(right, left.integer());
  }
  if (left.is_integral() && right.is_integral())
    return integer_arithmetic(operation, left.integer(), right.integer());
  const double left_number = left.real();
  return real_arithmetic(operation, left_number, right.real());
}

const Value* find_entry(const Entries& entries, const Value& key) {
  for (const auto& [candidate, value] : entries) {
    if (equal(candidate, key)) return &value;
  }
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  const auto found =
      std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value to_list(const Value& value) {
  if (value.has_items()) return value;
  Items items;
  if (value.is(Type::dict)) {
    for (const auto& entry : value.entries()) append_item(items, entry.first);
  } else if (value.is(Type::string)) {
    const std::string_view text = value.string();
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      unicode::next(text, end);
      append_item(items, text.substr(begin, end - begin));
    }
  } else if (!value.is(Type::undefined)) {
    value.mismatch("something to iterate over");
  }
  return items;
}

size_t length(const Value& value) {
  if (value.is(Type::undefined)) return 0;
  if (value.is(Type::dict)) return value.entries().size();
  if (!value.is(Type::string)) return value.items().size();
  Budget::spend(value.string().size() / 32);
  return unicode::length(value.string());
}

Value get_item(const Value& container, const Value& key) {
  if (container.is(Type::undefined)) container.mismatch("a value with items");
  if (container.is(Type::dict)) {
    if (const Value* found = find_entry(container.entries(), key)) return *found;
  } else if (key.is_integral() && (container.has_items() || container.is(Type::string))) {
    const auto size = static_cast<int64_t>(length(container));
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index < 0 || index >= size) return {};
    return container.has_items() ? container.items()[index] : slice(container, index, index + 1, nullptr);
  }
  if (!key.is(Type::string)) return {};
  return container.is(Type::loop) ? loop_attribute(container, key) : find_method(container, key);
}

Value get_attribute(const Value& container, const Value& name) {
  Value method = find_method(container, name);
  return method.is(Type::undefined) ? get_item(container, name) : method;
}

Value slice(const Value& sequence, const Value& start, const Value& stop, const Value& step) {
  if (sequence.is(Type::string)) {
    const std::string& text = sequence.string();
    const std::vector<uint32_t> offsets = character_offsets(text);
    std::string part;
    for_slice(std::ssize(offsets) - 1, start, stop, step,
              [&](size_t i) { part.append(text, offsets[i], offsets[i + 1] - offsets[i]); });
    return part;
  }
  Items part;
  for_slice(std::ssize(sequence.items()), start, stop, step,
            [&](size_t i) { append_item(part, sequence.items()[i]); });
  return {std::move(part), sequence.type()};
}

void append_item(Items& items, Value item) {
  Budget::spend();
  if (items.size() == items.capacity()) Budget::check_room(3 * items.size() * sizeof(Value));
  items.push_back(std::move(item));
}

void append_text(std::string& text, const Value& more) {
  Budget::spend();
  text += to_text(more);
  Budget::check_string(text.size());
}

}  // namespace troupe::jinja
