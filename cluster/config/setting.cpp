#include "cluster/config/setting.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "cluster/config/values.h"
#include "cluster/config/yaml_file.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

std::string plain_key(const std::string& given) {
  std::string key = ascii_lower(given);
  std::ranges::replace(key, '-', '_');
  return key;
}

// Text that is pasted from a page brings these along, and a block scalar ends with a line end.
std::string without_invisible_ends(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view mark : {"\n", "\u00a0", "\u200b", "\ufeff"}) {
      if (text.starts_with(mark)) text.remove_prefix(mark.size());
      if (text.ends_with(mark)) text.remove_suffix(mark.size());
    }
  }
  return std::string(text);
}

}  // namespace

Setting Setting::load(const std::filesystem::path& file) {
  return {read_yaml_file(file), file.string(), 1, ""};
}

bool Setting::has_key(std::string_view known) const { return plain_key(key_) == known; }

std::string Setting::text() const {
  std::string text = node_.IsScalar() ? without_invisible_ends(node_.Scalar()) : "";
  if (text.empty()) reject("expected one value");
  return text;
}

bool Setting::flag() const {
  bool value = false;
  if (YAML::convert<bool>::decode(node_, value)) return value;
  if (const auto spelt = node_.IsScalar() ? as_switch(text()) : std::nullopt) return *spelt;
  reject("expected true or false");
}

int64_t Setting::integer(int64_t min, int64_t max) const {
  return parsed([&](const std::string& given) { return parse_integer(given, min, max); });
}

double Setting::number(double min, double max) const {
  return parsed([&](const std::string& given) { return parse_number(given, min, max); });
}

std::vector<std::string> Setting::texts() const {
  if (node_.IsScalar()) {
    if (node_.Tag() == "?" && !has_key("devices") && text().find(", ") != std::string::npos)
      warn("this is one item; write a list as [a, b]");
    return {text()};
  }
  std::vector<std::string> texts;
  for (const Setting& item : items()) texts.push_back(item.text());
  return texts;
}

Json Setting::json() const {
  if (is_null()) return {};
  if (node_.IsScalar()) {
    const std::string& given = node_.Scalar();
    if (node_.Tag() != "?") return given;  // it has quotes
    // yaml-cpp also takes y and n, which no other reader does.
    if (bool value = false; given.size() > 1 && YAML::convert<bool>::decode(node_, value)) return value;
    const Json number = Json::parse(given, nullptr, false);
    return number.is_number() ? number : Json(given);
  }
  Json value = node_.IsMap() ? Json::object() : Json::array();
  for (const Setting& part : node_.IsMap() ? entries() : items()) {
    if (!node_.IsMap()) {
      value.push_back(part.json());
    } else {
      // This skips the search for a repeated key.
      value.get_ref<Json::object_t&>().emplace_back(part.key_, part.json());
    }
  }
  return value;
}

std::vector<Setting> Setting::items() const {
  if (!node_.IsSequence()) reject("expected a list");
  std::vector<Setting> items;
  for (const YAML::Node& item : node_) items.push_back({item, file_, item.Mark().line + 1, key_});
  return items;
}

std::vector<Setting> Setting::entries() const {
  if (is_null() || (node_.IsSequence() && node_.size() == 0)) return {};
  if (!node_.IsMap()) reject("expected lines of the form 'key: value'");
  std::vector<Setting> entries;
  std::vector<Setting> merged;
  std::set<std::string> seen;
  for (const auto& pair : node_) {
    const Setting entry(pair.second, file_, pair.first.Mark().line + 1, pair.first.Scalar());
    if (entry.key_.empty()) entry.reject("a key must be plain text");
    if (!seen.insert(entry.key_).second) entry.reject("given twice");
    if (entry.key_ != "<<") {
      entries.push_back(entry);
      continue;
    }
    for (const Setting& source : entry.node_.IsSequence() ? entry.items() : std::vector{entry}) {
      for (const Setting& inherited : source.entries()) merged.push_back(inherited);
    }
  }
  for (const Setting& inherited : merged) {
    if (seen.insert(inherited.key_).second) entries.push_back(inherited);
  }
  return entries;
}

void Setting::read(const std::vector<std::pair<std::string, Reader>>& readers) const {
  std::set<std::string> seen;
  for (const Setting& entry : entries()) {
    const std::string key = plain_key(entry.key_);
    if (key.starts_with("x_")) continue;
    const auto known = std::ranges::find(readers, key, &std::pair<std::string, Reader>::first);
    if (known == readers.end()) {
      std::vector<std::string> keys(readers.size());
      std::ranges::transform(readers, keys.begin(), &std::pair<std::string, Reader>::first);
      refuse("{}:{}: unknown key '{}'; the nearest known key is '{}'", file_, entry.line_, entry.key_,
             nearest_word(key, keys));
    }
    if (!seen.insert(key).second) entry.reject("given twice");
    if (!entry.is_null()) known->second(entry);
  }
}

void Setting::warn_if_blank(std::string_view key, std::string_view effect) const {
  for (const Setting& entry : entries()) {
    if (entry.has_key(key) && entry.is_null()) entry.warn(fmt::format("it has no value, so {}", effect));
  }
}

void Setting::warn(std::string_view cause) const { spdlog::warn("{}:{}: {}: {}", file_, line_, key_, cause); }

void Setting::reject(const std::string& cause) const {
  refuse("{}:{}: {}{}{}", file_, line_, key_, key_.empty() ? "" : ": ", cause);
}

}  // namespace troupe
