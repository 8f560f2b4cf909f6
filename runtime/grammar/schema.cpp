#include "runtime/grammar/schema.h"

#include <algorithm>
#include <charconv>

#include "runtime/common/error.h"
#include "runtime/grammar/formats.h"

namespace troupe::grammar {
namespace {

constexpr int kSubschema = kObject | kBoolean;

// The keywords that we enforce, and the types that their values may have. Any other is a label, unless it is
// in the next list.
const std::map<std::string, int, std::less<>> kEnforced = {{"type", kString | kArray},
                                                           {"const", kAnyType},
                                                           {"enum", kArray},
                                                           {"anyOf", kArray},
                                                           {"oneOf", kArray},
                                                           {"minimum", kNumber},
                                                           {"maximum", kNumber},
                                                           {"exclusiveMinimum", kNumber | kBoolean},
                                                           {"exclusiveMaximum", kNumber | kBoolean},
                                                           {"multipleOf", kNumber},
                                                           {"pattern", kString},
                                                           {"format", kString},
                                                           {"minLength", kWhole},
                                                           {"maxLength", kWhole},
                                                           {"items", kSubschema | kArray},
                                                           {"prefixItems", kArray},
                                                           {"additionalItems", kSubschema},
                                                           {"minItems", kWhole},
                                                           {"maxItems", kWhole},
                                                           {"properties", kObject},
                                                           {"patternProperties", kObject},
                                                           {"additionalProperties", kSubschema},
                                                           {"propertyNames", kSubschema},
                                                           {"required", kArray},
                                                           {"minProperties", kWhole},
                                                           {"maxProperties", kWhole}};

// The keywords that we refuse, each with the value at which it asks for nothing and so may pass.
const std::map<std::string, Json, std::less<>> kRefused = {{"not", false},
                                                           {"if", nullptr},
                                                           {"dependencies", Json::object()},
                                                           {"dependentRequired", Json::object()},
                                                           {"dependentSchemas", Json::object()},
                                                           {"uniqueItems", false},
                                                           {"contains", nullptr},
                                                           {"unevaluatedProperties", true},
                                                           {"unevaluatedItems", true},
                                                           {"$dynamicRef", nullptr},
                                                           {"$recursiveRef", nullptr}};

std::string_view text_in(const Json* value) {
  return value && value->is_string() ? std::string_view(value->get_ref<const std::string&>()) : "";
}

// One step of a JSON Pointer in a URI.
std::string unescape_step(std::string_view step) {
  std::string key;
  for (size_t i = 0; i < step.size(); ++i) {
    uint8_t byte = step[i];
    uint8_t escaped = 0;
    const char* digits = step.data() + i + 1;
    if (byte == '%' && i + 2 < step.size() &&
        std::from_chars(digits, digits + 2, escaped, 16).ptr == digits + 2) {
      byte = escaped;
      i += 2;
    } else if (step.substr(i, 2) == "~0" || step.substr(i, 2) == "~1") {
      byte = step[++i] == '0' ? '~' : '/';
    }
    key += static_cast<char>(byte);
  }
  return key;
}

bool find_place(const Json& from, const Json& node, std::string& place) {
  if (&from == &node) return true;
  if (!from.is_structured()) return false;
  for (const auto& item : from.items()) {
    if (!find_place(item.value(), node, place)) continue;
    place.insert(0, fmt::format("/{:.100}", item.key()));
    return true;
  }
  return false;
}

}  // namespace

Schema::Schema(const Json& document, bool screens) : document_(document), screens_(screens) {
  const std::string_view draft = text_in(member(document, "$schema"));
  has_prefix_items_ =
      draft.find("draft-0") == std::string_view::npos && draft.find("2019-09") == std::string_view::npos;
  if (draft.find("draft-03") != std::string_view::npos)
    refuse_at(document, "$schema", "names draft 3, which is not supported");
  index(document, document);
}

void Schema::index(const Json& node, const Json& base) {
  if (!node.is_structured()) return;
  const std::string_view id = text_in(member(node, "$id"));
  const Json& own = id.empty() || id.starts_with('#') ? base : node;
  if (member(node, "$ref")) bases_[&node] = &own;
  for (const Json& child : node) index(child, own);
}

void Schema::refuse_at(const Json& node, std::string_view keyword, std::string_view complaint) const {
  std::string place;
  find_place(document_, node, place);
  refuse("{} at #{} {}", keyword, place, complaint);
}

const Json& Schema::target_of(const Json& node) const {
  std::string_view pointer = text_in(member(node, "$ref"));
  if (pointer != "#" && !pointer.starts_with("#/"))
    refuse_at(node, "$ref", "must point into this schema, as #/$defs/name does");
  spend(std::ssize(pointer));
  const Json* target = bases_.at(&node);
  for (pointer.remove_prefix(1); !pointer.empty();) {
    const size_t end = std::min(pointer.find('/', 1), pointer.size());
    const std::string key = unescape_step(pointer.substr(1, end - 1));
    pointer.remove_prefix(end);
    size_t position = target->size();
    std::from_chars(key.data(), key.data() + key.size(), position);
    target = target->is_array() && position < target->size() ? &(*target)[position] : member(*target, key);
    if (!target) refuse_at(node, "$ref", "points at nothing");
  }
  return *target;
}

// Whether it has a keyword to enforce.
bool Schema::screen(const Json& node) const {
  bool binds = false;
  for (const auto& [keyword, value] : node.get_ref<const Json::object_t&>()) {
    spend(10);
    if (const auto refused = kRefused.find(keyword);
        screens_ && refused != kRefused.end() && value != refused->second)
      refuse_at(node, keyword, "can't be enforced while decoding");
    const auto enforced = kEnforced.find(keyword);
    if (enforced == kEnforced.end()) continue;
    binds = true;
    if (keyword == "required") spend(static_cast<int64_t>(value.size()));
    if ((type_of(value) & enforced->second) == 0 || (enforced->second == kWhole && value < 0) ||
        (keyword == "required" && !std::ranges::all_of(value, &Json::is_string)))
      refuse_at(node, keyword, "is malformed");
  }
  return binds;
}

void Schema::add(Conjunction& schema, const Json& node, std::vector<const Json*>& path) {
  const Descent descent;
  spend(10 + std::ssize(schema.parts) + std::ssize(path));
  // Some generators write {"not": {}} for a value that must be absent.
  const Json* forbidden = member(node, "not");
  if (node == false || (forbidden && (*forbidden == true || *forbidden == Json::object()))) {
    schema.impossible = true;
    return;
  }
  if (node.is_boolean()) return;
  if (!node.is_object()) refuse_at(node, "the schema", "must be an object, true or false");
  if (std::ranges::count(path, &node) > 0) refuse_at(node, "$ref", "leads back to itself");
  if (std::ranges::count(schema.parts, &node) > 0) return;
  if (screen(node)) schema.parts.push_back(&node);
  path.push_back(&node);
  if (member(node, "$ref")) add(schema, target_of(node), path);
  if (const Json* list = member(node, "allOf")) {
    if (!list->is_array()) refuse_at(node, "allOf", "is malformed");
    for (const Json& part : *list) add(schema, part, path);
  }
  path.pop_back();
}

Conjunction Schema::with(Conjunction schema, const Json& more) {
  spend(10 * std::ssize(schema.decided));
  std::vector<const Json*> path;
  add(schema, more, path);
  return schema;
}

Conjunction Schema::branch(Conjunction schema, const Fork& fork, const Json& chosen) {
  schema.decided.insert(fork.branches);
  return with(std::move(schema), chosen);
}

Conjunction Schema::property(const Conjunction& object, const std::string& name) {
  Conjunction schema;
  for (const Json* part : object.parts) {
    const Json* properties = member(*part, "properties");
    const Json* own = properties ? member(*properties, name) : nullptr;
    if (own) schema = with(std::move(schema), *own);
    bool covered = own != nullptr;
    if (const Json* patterns = member(*part, "patternProperties")) {
      for (const auto& [text, value] : patterns->get_ref<const Json::object_t&>()) {
        if (pattern(text, Reading::wide).accepts(name)) schema = with(std::move(schema), value);
        covered |= pattern(text, Reading::narrow).accepts(name);
      }
    }
    const Json* others = member(*part, "additionalProperties");
    if (others && !covered) schema = with(std::move(schema), *others);
  }
  return schema;
}

Conjunction Schema::item(const Conjunction& array, size_t index) {
  Conjunction schema;
  for (const Json* part : array.parts) {
    const Json* first = has_prefix_items_ ? member(*part, "prefixItems") : nullptr;
    const Json* rest = member(*part, "items");
    // Before 2020-12, prefixItems was called items, and items was called additionalItems.
    if (rest && rest->is_array()) first = std::exchange(rest, member(*part, "additionalItems"));
    const Json* own = first && index < first->size() ? &(*first)[index] : rest;
    if (own) schema = with(std::move(schema), *own);
  }
  return schema;
}

Conjunction Schema::property_names(const Conjunction& object) {
  Conjunction schema;
  for (const Json* names : object.all("propertyNames")) {
    schema = with(std::move(schema), *names);
    if (Fork(schema).branches) refuse_at(*names, "propertyNames", "can't be enforced with anyOf or oneOf");
  }
  return schema;
}

const Automaton& Schema::pattern(const std::string& text, Reading reading) {
  spend(20 + std::ssize(text) / 4);
  if (const auto known = patterns_.find({text, reading}); known != patterns_.end()) return known->second;
  try {
    return patterns_.emplace(std::pair(text, reading), any_match(text, reading)).first->second;
  } catch (const Error& error) {
    refuse("the pattern {:.200}: {}", Json(text).dump(-1, ' ', true), error.what());
  }
}

std::optional<Automaton> Schema::patterned_texts(const Conjunction& schema) {
  std::optional<Automaton> texts;
  const auto narrow = [&](const Automaton& allowed) {
    spend(allowed.size());
    texts = texts ? *texts & allowed : allowed;
  };
  for (const Json* text : schema.all("pattern")) narrow(pattern(text->get<std::string>(), Reading::narrow));
  for (const Json* name : schema.all("format")) {
    spend(std::ssize(text_in(name)));
    const auto [format, is_new] = formats_.try_emplace(name->get<std::string>());
    if (is_new) format->second = format_texts(format->first);
    if (format->second) narrow(*format->second);
  }
  return texts;
}

int Schema::possible_types(const Conjunction& schema) {
  const Descent descent;
  int types = 0;
  if (const Fork fork(schema); fork.branches) {
    for (const Json& chosen : *fork.branches) types |= possible_types(branch(schema, fork, chosen));
    return types;
  }
  const auto values = schema.listed_values();
  if (!values) return schema.intended_types();
  for (const Json* value : *values) types |= type_of(*value);
  return types & schema.types();
}

}  // namespace troupe::grammar
