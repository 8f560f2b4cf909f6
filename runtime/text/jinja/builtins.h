#pragma once

#include "runtime/text/jinja/value.h"

namespace troupe::jinja {

// Both refuse a name that they don't know.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Both give undefined for a name that they don't know.
Value find_method(const Value& owner, const Value& name);
Value find_global(const Value& name);

Value call_method(const Value& owner, std::string_view name, const Arguments& arguments = {});
// Python's `format % values`.
Value format_percent(std::string_view format, const Value& values);
// What dict() and namespace() make of their arguments.
Entries to_entries(const Arguments& arguments);
// Python's white space, which has four more control characters than Unicode's.
bool is_python_space(char32_t character);

}  // namespace troupe::jinja
