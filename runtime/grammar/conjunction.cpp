#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/common/error.h"
#include "runtime/grammar/schema.h"

namespace troupe::grammar {
namespace {

constexpr int kMaxFactor = 1000;

int count_in(const Json& value) { return static_cast<int>(std::min(value.get<double>(), 1e9)); }

int types_named(const Json& names) {
  static const std::map<std::string, int> kTypes = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kWhole}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  int types = 0;
  // Iterating over a string gives that string once.
  for (const Json& name : names) {
    spend(5);
    const auto type = name.is_string() ? kTypes.find(name.get<std::string>()) : kTypes.end();
    if (type == kTypes.end())
      refuse("type has {:.60}, which is no type of JSON Schema", name.dump(-1, ' ', true));
    types |= type->second;
  }
  return types;
}

// `inward` is 1 for a lower bound, and -1 for an upper one.
std::optional<NumberBound> tightest(const Conjunction& schema, const char* plain, const char* open,
                                    int inward) {
  std::optional<NumberBound> best;
  const auto offer = [&](const Json* value, bool exclusive) {
    if (!value || !value->is_number()) return;
    const NumberBound bound{value->get<long double>(), exclusive};
    if (!best ||
        std::pair(bound.value * inward, exclusive) > std::pair(best->value * inward, best->exclusive))
      best = bound;
  };
  for (const Json* part : schema.parts) {
    // In draft 4 the exclusive keyword is a flag on the other.
    const Json* exclusive = member(*part, open);
    offer(member(*part, plain), exclusive && *exclusive == true);
    offer(exclusive, true);
  }
  return best;
}

}  // namespace

const Json* member(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  spend(1 + static_cast<int64_t>(object.size() * (1 + key.size() / 256) / 2));
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (name == key) return &value;
  }
  return nullptr;
}

int type_of(const Json& value) {
  if (value.is_number()) return std::floor(value.get<double>()) == value.get<double>() ? kWhole : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

std::vector<const Json*> Conjunction::all(const char* keyword) const {
  std::vector<const Json*> values;
  for (const Json* part : parts) {
    if (const Json* value = member(*part, keyword)) values.push_back(value);
  }
  return values;
}

int Conjunction::at_least(const char* keyword) const {
  int least = 0;
  for (const Json* value : all(keyword)) least = std::max(least, count_in(*value));
  return least;
}

std::optional<int> Conjunction::at_most(const char* keyword) const {
  std::optional<int> most;
  for (const Json* value : all(keyword)) most = std::min(most.value_or(count_in(*value)), count_in(*value));
  return most;
}

int Conjunction::types() const {
  int allowed = impossible ? 0 : kAnyType;
  for (const Json* names : all("type")) allowed &= types_named(*names);
  return allowed;
}

int Conjunction::intended_types() const {
  if (impossible || has("type") || has("enum") || has("const")) return types();
  static const std::pair<int, std::vector<const char*>> kSigns[] = {
      {kObject, {"properties", "patternProperties", "additionalProperties", "required"}},
      {kArray, {"items", "prefixItems"}},
      {kString, {"pattern", "minLength", "maxLength"}}};
  int intended = 0;
  for (const auto& [type, keywords] : kSigns) {
    if (std::ranges::any_of(keywords, [this](const char* keyword) { return has(keyword); })) intended |= type;
  }
  return intended == 0 ? kAnyType : intended;
}

std::optional<std::vector<const Json*>> Conjunction::listed_values() const {
  if (has("const")) return std::vector{all("const")[0]};
  if (!has("enum")) return std::nullopt;
  const Json& list = *all("enum")[0];
  spend(static_cast<int64_t>(list.size()));
  std::vector<const Json*> values;
  for (const Json& value : list) values.push_back(&value);
  return values;
}

NumberRange Conjunction::number_range() const {
  NumberRange range{tightest(*this, "minimum", "exclusiveMinimum", 1),
                    tightest(*this, "maximum", "exclusiveMaximum", -1), (types() & kFraction) == 0};
  for (const Json* factor : all("multipleOf")) {
    const int whole =
        type_of(*factor) == kWhole && *factor > 0 && *factor <= kMaxFactor ? count_in(*factor) : 0;
    range.whole = true;
    range.multiple_of = std::lcm(range.multiple_of, whole);
    if (range.multiple_of == 0 || range.multiple_of > kMaxFactor)
      refuse("multipleOf is {}, but can be enforced only for a whole number from 1 to {}", factor->dump(),
             kMaxFactor);
  }
  return range;
}

std::set<std::string> Conjunction::required() const {
  std::set<std::string> keys;
  for (const Json* list : all("required")) {
    for (const Json& name : *list) spend(20 + std::ssize(*keys.insert(name.get<std::string>()).first) / 4);
  }
  return keys;
}

std::vector<std::string> Conjunction::names() const {
  std::vector<std::string> keys;
  std::set<std::string> seen;
  const auto offer = [&](const std::string& name) {
    spend(20 + std::ssize(name) / 4);
    if (seen.insert(name).second) keys.push_back(name);
  };
  for (const Json* properties : all("properties")) {
    for (const auto& [name, value] : properties->get_ref<const Json::object_t&>()) offer(name);
  }
  for (const Json* list : all("required")) {
    for (const Json& name : *list) offer(name.get<std::string>());
  }
  return keys;
}

bool Conjunction::lists_its_keys() const {
  const std::vector<const Json*> others = all("additionalProperties");
  if (has("patternProperties")) return false;
  if (std::ranges::any_of(others, [](const Json* schema) { return *schema == false; })) return true;
  return others.empty() && has("properties");
}

Fork::Fork(const Conjunction& schema) {
  for (const char* keyword : {"anyOf", "oneOf"}) {
    for (const Json* list : schema.all(keyword)) {
      if (schema.decided.contains(list)) continue;
      branches = list;
      exclusive = keyword[0] == 'o';
      return;
    }
  }
}

}  // namespace troupe::grammar
