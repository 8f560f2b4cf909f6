#include <ctime>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"

namespace troupe::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox
constexpr size_t kMaxTimeText = 256;

Value make_range(const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.get(has_start, "").integer();
  const int64_t step = arguments.get(2, "", 1).integer();
  if (step == 0) refuse("a range's step can't be zero");
  Items numbers;
  for (int64_t number = has_start ? arguments.positional[0].integer() : 0;
       step > 0 ? number < stop : number > stop;) {
    if (numbers.size() == kMaxRange) refuse("a range has over {} numbers", kMaxRange);
    append_item(numbers, number);
    if (__builtin_add_overflow(number, step, &number)) break;
  }
  return numbers;
}

Value format_time(const Arguments& arguments) {
  const Value format = arguments.get(0, "format");
  if (format.string().size() > kMaxTimeText) refuse("a time format has over {} bytes", kMaxTimeText);
  Budget::spend(kMaxTimeText);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char text[4 * kMaxTimeText];
  return std::string_view(text, std::strftime(text, sizeof(text), format.string().c_str(), &local));
}

[[noreturn]] Value raise_exception(const Arguments& arguments) {
  refuse("{:.1000}", to_text(arguments.get(0, "message")));
}

}  // namespace

Entries to_entries(const Arguments& arguments) {
  const Value source = arguments.get(0, "", Items{});
  Entries entries;
  if (source.is(Type::dict)) {
    entries = source.entries();
  } else {
    for (const Value& pair : source.items()) set_entry(entries, get_item(pair, 0), get_item(pair, 1));
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  return entries;
}

Value find_global(const Value& name) {
  const std::string& key = name.string();
  if (key == "range") return Value::function(make_range);
  if (key == "dict") return Value::function(to_entries);
  if (key == "strftime_now") return Value::function(format_time);
  if (key == "raise_exception") return Value::function(raise_exception);
  return Value::undefined(name);
}

}  // namespace troupe::jinja
