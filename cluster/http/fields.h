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

// An empty object that takes `keys` without growing. A Json object copies all of its values when it grows.
Json object_with_room(size_t keys);

// Reads a request's object, and keeps track so that no field goes unheard. Null counts as absent. Whatever
// is wrong throws a Problem that names the field. The object must outlive this.
class Fields {
 public:
  static constexpr size_t kMaxKeys = 1024;  // each look-up reads them all
  static constexpr size_t kAnySize = std::numeric_limits<size_t>::max();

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
  std::optional<std::string> text(std::string_view name, size_t max_bytes = kAnySize);
  std::string nonempty_text(std::string_view name, size_t max_bytes = kAnySize);
  std::optional<std::string> one_of(std::string_view name, std::initializer_list<std::string_view> choices);
  // A single string counts as a list of one.
  std::vector<std::string> texts(std::string_view name, size_t max_items, size_t max_bytes);
  std::vector<int32_t> token_ids(std::string_view name, size_t max_items);
  // `list` is the field `name` or a part of it.
  std::vector<int32_t> token_ids_in(std::string_view name, const Json& list) const;
  const Json* list(std::string_view name, size_t max_items);
  std::optional<Fields> object(std::string_view name);
  std::vector<Fields> objects(std::string_view name, size_t max_items);

  // A feature that we lack passes only at a value that asks for nothing. `neutral` is that value's JSON.
  void unsupported(std::string_view name, std::string_view neutral = "null");
  bool is_harmless(std::string_view name, std::string_view neutral);
  // The fields, other than null, that nothing has read so far.
  std::vector<std::string> unheard() const;
  // Call it once every known field has been read.
  void refuse_unknown() const;
  [[noreturn]] void refuse(std::string_view name, std::string_view complaint) const;
  std::string path_of(std::string_view name) const;

 private:
  std::optional<Json> scalar(std::string_view name);
  void check_count(std::string_view name, const Json& list, size_t max_items) const;

  const Json* object_;
  std::string path_;
  bool textual_;
  std::set<const Json*> heard_;
};

}  // namespace troupe::http
