#include "runtime/text/jinja/value.h"

#include <algorithm>
#include <bit>

#include "runtime/common/error.h"

namespace troupe::jinja {
namespace {

constexpr size_t kAllocationBytes = 96;
constexpr std::string_view kTypeNames[] = {"undefined",  "none",   "a boolean",  "an integer",  "a float",
                                           "a string",   "a list", "a tuple",    "a generator", "a dict",
                                           "a function", "a loop", "a namespace"};

template <class Content>
struct Charged {
  Charged(Content held, size_t bytes) : holding(kAllocationBytes + bytes), content(std::move(held)) {}
  Budget::Holding holding;
  Content content;
};

}  // namespace

template <class Content>
void Value::hold(Content content, size_t bytes, int inner_depth) {
  if (inner_depth >= kMaxValueDepth) refuse("it nests values deeper than {} levels", kMaxValueDepth);
  depth_ = inner_depth + 1;
  content_ = std::make_shared<Charged<Content>>(std::move(content), bytes);
}

template <class Content>
const Content& Value::held() const {
  return static_cast<const Charged<Content>*>(content_.get())->content;
}

Value::Value(double number) : type_(Type::real), number_(std::bit_cast<int64_t>(number)) {}

Value::Value(std::string text) : type_(Type::string) {
  const size_t bytes = text.capacity();
  Budget::check_string(text.size());
  hold(std::move(text), bytes, 0);
}

Value::Value(Items items, Type type) : type_(type) {
  uint8_t depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  const size_t bytes = items.capacity() * sizeof(Value);
  hold(std::move(items), bytes, depth);
}

Value::Value(Entries entries) : type_(Type::dict) {
  uint8_t depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth_, value.depth_});
  const size_t bytes = entries.capacity() * 2 * sizeof(Value);
  hold(std::move(entries), bytes, depth);
}

Value Value::function(Function body, const Value& captured) {
  Value value;
  value.type_ = Type::function;
  value.hold(std::move(body), kAllocationBytes, captured.depth_);
  return value;
}

Value Value::loop(const Value& list, size_t index) {
  Value value = list;
  value.type_ = Type::loop;
  value.number_ = static_cast<int64_t>(index);
  return value;
}

Value Value::name_space(size_t number) {
  Value value(number);
  value.type_ = Type::name_space;
  return value;
}

Value Value::undefined(const Value& name) {
  Value value = name.is(Type::string) ? name : Value();
  value.type_ = Type::undefined;
  return value;
}

bool Value::truthy() const {
  if (is_number()) return real() != 0;
  if (is(Type::string)) return !string().empty();
  if (is(Type::list) || is(Type::tuple)) return !items().empty();
  if (is(Type::dict)) return !entries().empty();
  return !is(Type::undefined) && !is(Type::none);
}

int64_t Value::integer() const {
  if (!is_integral()) mismatch("an integer");
  return number_;
}

double Value::real() const {
  if (!is_number()) mismatch("a number");
  return is(Type::real) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

const std::string& Value::string() const {
  if (!is(Type::string)) mismatch("a string");
  return held<std::string>();
}

const Items& Value::items() const {
  if (!has_items() && !is(Type::loop)) mismatch("a list");
  return held<Items>();
}

const Entries& Value::entries() const {
  if (!is(Type::dict)) mismatch("a dict");
  return held<Entries>();
}

Value Value::call(const Arguments& arguments) const {
  if (!is(Type::function)) mismatch("a function");
  return held<Function>()(arguments);
}

void Value::mismatch(std::string_view wanted) const {
  if (is(Type::undefined) && content_) refuse("'{:.100}' is undefined", held<std::string>());
  refuse("expected {}, but the value is {}", wanted, kTypeNames[static_cast<size_t>(type_)]);
}

const Value* Arguments::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  Budget::spend(named.size());
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  const Value* found = find(position, name);
  return found ? *found : fallback;
}

}  // namespace troupe::jinja
