#include "cluster/http/fields.h"

#include <fmt/format.h>

#include "cluster/http/encodings.h"
#include "cluster/http/problem.h"

namespace troupe::http {
namespace {

// JavaScript and some JSON writers can't tell 16 from 16.0.
bool is_whole_between(const Json& value, double min, double max) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= min && number <= max && number == std::floor(number);
}

}  // namespace

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json object_with_room(size_t keys) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(keys);
  return object;
}

Fields::Fields(const Json& object, std::string path, bool textual)
    : object_(&object), path_(std::move(path)), textual_(textual) {
  const std::string_view what = path_.empty() ? "the request" : std::string_view(path_);
  if (!object.is_object()) throw Problem(400, fmt::format("{} must be a JSON object", what), path_);
  if (object.size() > kMaxKeys)
    throw Problem(400, fmt::format("{} may have at most {} keys", what, kMaxKeys), path_);
}

const Json* Fields::find(std::string_view name) {
  const auto found = object_->find(std::string(name));
  if (found == object_->end() || found->is_null()) return nullptr;
  heard_.insert(&*found);
  return &*found;
}

std::optional<Json> Fields::scalar(std::string_view name) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (value->is_structured()) return Json();
  if (!textual_ || !value->is_string()) return *value;
  const auto& word = value->get_ref<const std::string&>();
  if (equal_ignoring_case(word, "true")) return Json(true);
  if (equal_ignoring_case(word, "false")) return Json(false);
  return word.find_first_of("[{") == std::string::npos ? Json::parse(word, nullptr, false) : Json();
}

std::optional<bool> Fields::boolean(std::string_view name) {
  const auto value = scalar(name);
  if (!value) return std::nullopt;
  if (!value->is_boolean()) refuse(name, "must be true or false");
  return value->get<bool>();
}

std::optional<int> Fields::integer(std::string_view name, int min, int max) {
  const auto value = scalar(name);
  if (!value) return std::nullopt;
  if (!is_whole_between(*value, min, max))
    refuse(name, fmt::format("must be a whole number from {} to {}", min, max));
  return value->get<int>();
}

std::optional<double> Fields::number(std::string_view name, double min, double max) {
  const auto value = scalar(name);
  if (!value) return std::nullopt;
  if (!value->is_number() || value->get<double>() < min || value->get<double>() > max) {
    refuse(name, fmt::format("must be a number from {} to {}", min, max));
  }
  return value->get<double>();
}

std::optional<double> Fields::positive(std::string_view name, double max) {
  const auto value = scalar(name);
  if (!value) return std::nullopt;
  if (!value->is_number() || value->get<double>() > max || value->get<float>() <= 0) {
    refuse(name, fmt::format("must be a number above 0 and at most {}", max));
  }
  return value->get<double>();
}

std::optional<uint64_t> Fields::seed(std::string_view name) {
  const auto value = scalar(name);
  if (!value) return std::nullopt;
  if (!value->is_number_integer()) refuse(name, "must be a whole number of at most 64 bits");
  return value->get<uint64_t>();
}

std::optional<std::string> Fields::text(std::string_view name, size_t max_bytes) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!value->is_string()) refuse(name, "must be a string");
  if (value->get_ref<const std::string&>().size() > max_bytes)
    refuse(name, fmt::format("may be at most {} bytes long", max_bytes));
  return value->get<std::string>();
}

std::string Fields::nonempty_text(std::string_view name, size_t max_bytes) {
  std::string value = text(name, max_bytes).value_or("");
  if (value.empty()) refuse(name, "is needed, and can't be empty");
  return value;
}

std::optional<std::string> Fields::one_of(std::string_view name,
                                          std::initializer_list<std::string_view> choices) {
  auto value = text(name);
  if (value && std::ranges::find(choices, *value) == choices.end()) {
    refuse(name, fmt::format("'{}' is not supported; use {}", excerpt(*value), fmt::join(choices, " or ")));
  }
  return value;
}

std::vector<std::string> Fields::texts(std::string_view name, size_t max_items, size_t max_bytes) {
  std::vector<std::string> values;
  const Json* list = find(name);
  if (!list) return values;
  check_count(name, *list, max_items);
  // Iterating over a string gives that string once.
  for (const Json& item : *list) {
    if (list->is_object() || !item.is_string()) refuse(name, "must be a string or a list of strings");
    values.push_back(item.get<std::string>());
    if (values.back().size() > max_bytes)
      refuse(name, fmt::format("may have strings of at most {} bytes", max_bytes));
  }
  return values;
}

std::vector<int32_t> Fields::token_ids(std::string_view name, size_t max_items) {
  const Json* ids = list(name, max_items);
  return ids ? token_ids_in(name, *ids) : std::vector<int32_t>();
}

std::vector<int32_t> Fields::token_ids_in(std::string_view name, const Json& list) const {
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& id : list) {
    if (!is_whole_between(id, 0, std::numeric_limits<int32_t>::max())) {
      refuse(name, fmt::format("has something other than a token id at index {}", ids.size()));
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

const Json* Fields::list(std::string_view name, size_t max_items) {
  const Json* value = find(name);
  if (value && !value->is_array()) refuse(name, "must be a list");
  if (value) check_count(name, *value, max_items);
  return value;
}

std::optional<Fields> Fields::object(std::string_view name) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  return Fields(*value, path_of(name), textual_);
}

std::vector<Fields> Fields::objects(std::string_view name, size_t max_items) {
  std::vector<Fields> items;
  const Json* values = list(name, max_items);
  if (!values) return items;
  for (const Json& item : *values) {
    items.emplace_back(item, fmt::format("{}[{}]", path_of(name), items.size()), textual_);
  }
  return items;
}

void Fields::unsupported(std::string_view name, std::string_view neutral) {
  if (is_harmless(name, neutral)) return;
  refuse(name,
         neutral == "null" ? "is not supported" : fmt::format("is not supported, except as {}", neutral));
}

bool Fields::is_harmless(std::string_view name, std::string_view neutral) {
  const Json* value = find(name);
  if (!value) return true;
  const Json harmless = Json::parse(neutral);
  return *value == harmless || (!value->is_structured() && scalar(name) == harmless);
}

std::vector<std::string> Fields::unheard() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : object_->get_ref<const Json::object_t&>()) {
    if (!value.is_null() && !heard_.contains(&value)) names.push_back(name);
  }
  return names;
}

void Fields::refuse_unknown() const {
  for (const std::string& name : unheard()) refuse(name, "is not a field that this route supports");
}

void Fields::refuse(std::string_view name, std::string_view complaint) const {
  throw Problem(400, fmt::format("{} {}", path_of(name), complaint), path_of(name));
}

void Fields::check_count(std::string_view name, const Json& list, size_t max_items) const {
  if (list.size() > max_items) refuse(name, fmt::format("may have at most {} items", max_items));
}

std::string Fields::path_of(std::string_view name) const {
  return path_.empty() ? excerpt(name) : fmt::format("{}.{}", path_, excerpt(name));
}

}  // namespace troupe::http
