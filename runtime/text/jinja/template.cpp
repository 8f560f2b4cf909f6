#include "runtime/text/jinja/template.h"

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/renderer.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::jinja {
namespace {

Value from_json(const Json& json) {
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>())
      entries.emplace_back(key, from_json(item));
    return entries;
  }
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) append_item(items, from_json(item));
    return items;
  }
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  return json.is_null() ? Value(nullptr) : Value(json.get<int64_t>());
}

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kMaxTemplateBytes) refuse("it is longer than {} bytes", kMaxTemplateBytes);
  if (!unicode::is_valid(source)) refuse("it is not valid UTF-8; save it in that encoding");
  body_ = std::make_shared<const Body>(parse_template(source));
}

std::string Template::render(const Json& variables, size_t max_steps) const {
  Budget budget(max_steps);
  return render_body(*body_, from_json(variables).entries());
}

}  // namespace troupe::jinja
