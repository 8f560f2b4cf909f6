#include "runtime/model/config_fields.h"

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe {

ConfigFields::ConfigFields(Json object, std::string where)
    : object_(std::move(object)), where_(std::move(where)) {}

bool ConfigFields::has(const std::string& key) const {
  return object_.contains(key) && !object_[key].is_null();
}

int ConfigFields::count(const std::string& key) const {
  constexpr int kLargest = 1 << 24;
  const Json& value = at(key);
  if (!value.is_number() || value < 1 || value > kLargest || value != value.get<int>()) {
    refuse_field(key, fmt::format("it must be a whole number from 1 to {}", kLargest));
  }
  return value;
}

double ConfigFields::number(const std::string& key) const {
  if (!at(key).is_number() || at(key) < 0) refuse_field(key, "it must be a number, and not negative");
  return at(key);
}

double ConfigFields::above_zero(const std::string& key) const {
  if (number(key) == 0) refuse_field(key, "it must be above zero");
  return number(key);
}

bool ConfigFields::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_boolean()) refuse_field(key, "it must be true or false");
  return at(key);
}

std::string ConfigFields::text(const std::string& key) const {
  if (!at(key).is_string()) refuse_field(key, "it must be a string");
  return at(key);
}

std::vector<double> ConfigFields::numbers(const std::string& key, size_t size) const {
  const Json& list = at(key);
  if (!list.is_array() || list.size() != size ||
      !std::ranges::all_of(list, [](const Json& value) { return value.is_number() && value > 0; })) {
    refuse_field(key, fmt::format("it must list {} numbers above zero", size));
  }
  return list;
}

ConfigFields ConfigFields::object(const std::string& key) const {
  if (!at(key).is_object()) refuse_field(key, "it must be an object");
  return {at(key), fmt::format("{}: {}", where_, key)};
}

void ConfigFields::require(const std::string& key, const Json& supported) const {
  if (has(key) && at(key) != supported) refuse_field(key, "Troupe supports only " + supported.dump());
}

void ConfigFields::refuse_field(const std::string& key, std::string_view reason) const {
  refuse("{}: {} is {:.100}, but {}", where_, key, at(key).dump(-1, ' ', true), reason);
}

const Json& ConfigFields::at(const std::string& key) const {
  if (!has(key)) refuse("{}: {} is missing", where_, key);
  return object_[key];
}

}  // namespace troupe
