#pragma once

#include "runtime/text/jinja/value.h"

// Python's operators, as Jinja's sandbox offers them.
namespace troupe::jinja {

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
// ==, !=, <, <=, >, >=, "in" or "not in".
bool compare(std::string_view operation, const Value& left, const Value& right);
// +, -, *, /, //, %, ** or ~.
Value arithmetic(std::string_view operation, const Value& left, const Value& right);

const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);

// What a for loop goes through: a list's items, a dict's keys or a string's characters.
Value to_list(const Value& value);
size_t length(const Value& value);

// a[key] prefers an item and a.name prefers a method. Both give undefined where there is neither.
Value get_item(const Value& container, const Value& key);
Value get_attribute(const Value& container, const Value& name);
Value slice(const Value& sequence, const Value& start, const Value& stop, const Value& step);

// These two refuse to grow past the budget.
void append_item(Items& items, Value item);
void append_text(std::string& text, const Value& more);

}  // namespace troupe::jinja
