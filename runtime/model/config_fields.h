#pragma once

#include <string>
#include <vector>

#include "runtime/common/json.h"

namespace troupe {

// Typed access to an object in a model's config. A null counts as absent. Refusals name the file and field.
class ConfigFields {
 public:
  ConfigFields(Json object, std::string where);

  const Json& json() const { return object_; }
  const std::string& where() const { return where_; }

  bool has(const std::string& key) const;
  int count(const std::string& key) const;  // above zero
  int count(const std::string& key, int fallback) const { return has(key) ? count(key) : fallback; }
  int count_or_zero(const std::string& key) const { return !has(key) || at(key) == 0 ? 0 : count(key); }
  double number(const std::string& key) const;  // not negative
  double number(const std::string& key, double fallback) const { return has(key) ? number(key) : fallback; }
  double above_zero(const std::string& key) const;
  bool flag(const std::string& key, bool fallback = false) const;
  std::string text(const std::string& key) const;
  std::vector<double> numbers(const std::string& key, size_t size) const;  // each above zero
  ConfigFields object(const std::string& key) const;

  // Refuses any other value. The field may be absent.
  void require(const std::string& key, const Json& supported) const;
  [[noreturn]] void refuse_field(const std::string& key, std::string_view reason) const;

 private:
  const Json& at(const std::string& key) const;

  Json object_;
  std::string where_;
};

}  // namespace troupe
