#pragma once

#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/common/json.h"

namespace troupe::http {

// Never throws: a broken character becomes U+FFFD.
std::string dump(const Json& value);

// Reads a request's object, and keeps track so that no field goes unheard. Null counts as absent. Whatever
// is wrong throws a Problem that names the field. The object must outlive this.
class Fields {
 public:
  // With `textual`, numbers and booleans may come as strings, as they do in a query or a form.
  explicit Fields(const Json& object, std::string path = {}, bool textual = false);

  const Json& json() const { return *object_; }
  const Json* find(std::string_view name);

  std::optional<bool> boolean(std::string_view name);
  bool flag(std::string_view name) { return boolean(name).value_or(false); }
  std::optional<int> integer(std::string_view name, int min, int max = std::numeric_limits<int>::max());
  std::optional<double> number(std::string_view name, double min, double max);
  // Above 0.
  std::optional<double> positive(std::string_view name, double max);
  // Any 64 bits, signed or not.
  std::optional<uint64_t> seed(std::string_view name);
  std::optional<std::string> text(std::string_view name);
  std::string nonempty_text(std::string_view name);
  std::optional<std::string> one_of(std::string_view name, std::initializer_list<std::string_view> choices);
  // A single string counts as a list of one.
  std::vector<std::string> texts(std::string_view name);
  std::vector<int32_t> token_ids(std::string_view name);
  std::vector<int32_t> token_ids(std::string_view name, const Json& list) const;
  const Json* list(std::string_view name);
  std::optional<Fields> object(std::string_view name);
  std::vector<Fields> objects(std::string_view name);

  // A feature that we lack passes only at a value that asks for nothing. `neutral` is that value's JSON.
  void unsupported(std::string_view name, std::string_view neutral = "null");
  // Call it once every known field has been read.
  void refuse_unknown() const;
  [[noreturn]] void refuse(std::string_view name, std::string_view complaint) const;

 private:
  std::optional<Json> scalar(std::string_view name);
  std::string path_of(std::string_view name) const;

  const Json* object_;
  std::string path_;
  bool textual_;
  std::set<const Json*> heard_;
};

}  // namespace troupe::http
