#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/jinja/budget.h"

namespace troupe::jinja {

class Value;
struct Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;

enum class Type : uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  generator,  // what map and select return: true even when empty
  dict,
  function,
  loop,
  name_space,
};

// A Python value, immutable and cheap to copy. The accessors refuse a value of the wrong type.
class Value {
 public:
  Value() = default;
  Value(std::nullptr_t) : type_(Type::none) {}
  Value(bool truth) : type_(Type::boolean), number_(truth) {}
  Value(int64_t number) : type_(Type::integer), number_(number) {}
  Value(int number) : Value(int64_t{number}) {}
  Value(size_t number) : Value(static_cast<int64_t>(number)) {}
  Value(double number);
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Items items, Type type = Type::list);
  // The keys must differ.
  Value(Entries entries);
  // `captured` is the value that the function holds on to, if any.
  static Value function(Function body, const Value& captured = nullptr);
  // The `loop` variable at one of the list's items.
  static Value loop(const Value& list, size_t index);
  // A namespace is the only mutable value, and so could form cycles. The renderer therefore owns it, and the
  // value holds only its number.
  static Value name_space(size_t number);
  static Value undefined(const Value& name);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool is_integral() const { return is(Type::integer) || is(Type::boolean); }
  bool is_number() const { return is_integral() || is(Type::real); }
  bool has_items() const { return is(Type::list) || is(Type::tuple) || is(Type::generator); }
  bool truthy() const;

  int64_t integer() const;
  double real() const;
  const std::string& string() const;
  const Items& items() const;
  const Entries& entries() const;
  Value call(const Arguments& arguments) const;
  // A loop's present position, or a namespace's number.
  size_t index() const { return number_; }

  // Throws an error that says that this is not what was `wanted`.
  [[noreturn]] void mismatch(std::string_view wanted) const;

 private:
  template <class Content>
  void hold(Content content, size_t bytes, int inner_depth);
  template <class Content>
  const Content& held() const;

  Type type_ = Type::undefined;
  uint8_t depth_ = 0;  // bounded, so that walking or freeing a value can't overflow the stack
  int64_t number_ = 0;
  std::shared_ptr<const void> content_;
};

struct Arguments {
  Items positional;
  std::vector<std::pair<std::string, Value>> named;

  // By position or by name.
  const Value* find(size_t position, std::string_view name) const;
  Value get(size_t position, std::string_view name, const Value& fallback = {}) const;
};

// Python's str and repr.
std::string to_text(const Value& value);
std::string to_repr(const Value& value);

// json.dumps, with the arguments that transformers' `tojson` takes.
std::string to_json(const Value& value, const Arguments& options);

}  // namespace troupe::jinja
