#include <map>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"

namespace troupe::jinja {
namespace {

const std::map<std::string_view, Type> kTypeTests = {
    {"undefined", Type::undefined}, {"none", Type::none},        {"boolean", Type::boolean},
    {"integer", Type::integer},     {"float", Type::real},       {"string", Type::string},
    {"mapping", Type::dict},        {"callable", Type::function}};

const std::map<std::string_view, std::string_view> kComparisonTests = {
    {"==", "=="}, {"eq", "=="}, {"equalto", "=="},    {"!=", "!="}, {"ne", "!="}, {"in", "in"},
    {"<", "<"},   {"lt", "<"},  {"lessthan", "<"},    {"<=", "<="}, {"le", "<="}, {">=", ">="},
    {">", ">"},   {"gt", ">"},  {"greaterthan", ">"}, {"ge", ">="}};

bool is_unchanged_only_by(std::string_view keeping, std::string_view changing, const Value& subject) {
  const Value text = to_text(subject);
  return equal(call_method(text, keeping), text) && !equal(call_method(text, changing), text);
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "defined") return !subject.is(Type::undefined);
  if (const auto test = kTypeTests.find(name); test != kTypeTests.end()) return subject.is(test->second);
  const Value other = arguments.get(0, "");
  if (const auto test = kComparisonTests.find(name); test != kComparisonTests.end()) {
    return compare(test->second, subject, other);
  }
  if (name == "true" || name == "false")
    return subject.is(Type::boolean) && subject.truthy() == (name == "true");
  if (name == "iterable" || name == "sequence") {
    if (subject.is(Type::generator)) return name == "iterable";
    return subject.has_items() || subject.is(Type::string) || subject.is(Type::dict) ||
           subject.is(Type::undefined);
  }
  if (name == "number") return subject.is_number();
  if (name == "sameas") return subject.type() == other.type() && equal(subject, other);
  if (name == "odd" || name == "even") return equal(arithmetic("%", subject, 2), name == "odd");
  if (name == "divisibleby") return equal(arithmetic("%", subject, other), 0);
  if (name == "lower") return is_unchanged_only_by("lower", "upper", subject);
  if (name == "upper") return is_unchanged_only_by("upper", "lower", subject);
  refuse("the test '{:.100}' is not supported", name);
}

}  // namespace troupe::jinja
