#include "cluster/config/setting.h"

#include <yaml-cpp/depthguard.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "cluster/config/values.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

constexpr size_t kMaxFileBytes = 4 << 20;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

Setting Setting::load(const std::filesystem::path& file) {
  std::string text = read_file(file, kMaxFileBytes);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.size() > 1) {
      refuse("{}:{}: a second YAML document begins", file.string(), documents[1].Mark().line + 1);
    }
    return {documents.empty() ? YAML::Node() : documents[0], file.string(), 1, ""};
  } catch (const YAML::DeepRecursion& error) {
    refuse("{}:{}: nested too deeply", file.string(), error.mark.line + 1);
  } catch (const YAML::Exception& error) {
    const bool odd_spaces =
        text.find("\n\t") != std::string::npos || text.find("\u00a0") != std::string::npos;
    refuse("{}:{}: not valid YAML: {}{}", file.string(), error.mark.line + 1, error.msg,
           odd_spaces ? "; the file has tabs or no-break spaces, and YAML needs plain spaces" : "");
  }
}

std::string Setting::text() const {
  if (!node_.IsScalar() || node_.Scalar().empty()) reject("expected one value");
  return node_.Scalar();
}

bool Setting::flag() const {
  bool value = false;
  if (!YAML::convert<bool>::decode(node_, value)) reject("expected true or false");
  return value;
}

int64_t Setting::integer(int64_t min, int64_t max) const {
  return parsed([&](const std::string& given) { return parse_integer(given, min, max); });
}

double Setting::number(double min, double max) const {
  return parsed([&](const std::string& given) { return parse_number(given, min, max); });
}

std::vector<std::string> Setting::texts() const {
  if (node_.IsScalar()) return {text()};
  std::vector<std::string> texts;
  for (const Setting& item : items()) texts.push_back(item.text());
  return texts;
}

std::vector<Setting> Setting::items() const {
  if (!node_.IsSequence()) reject("expected a list");
  std::vector<Setting> items;
  for (const YAML::Node& item : node_) items.push_back({item, file_, item.Mark().line + 1, key_});
  return items;
}

std::vector<Setting> Setting::entries() const {
  if (is_null()) return {};
  if (!node_.IsMap()) reject("expected lines of the form 'key: value'");
  std::vector<Setting> entries;
  std::set<std::string> seen;
  for (const auto& entry : node_) {
    entries.push_back({entry.second, file_, entry.first.Mark().line + 1, entry.first.Scalar()});
    if (entries.back().key_.empty()) entries.back().reject("a key must be plain text");
    if (!seen.insert(entries.back().key_).second) entries.back().reject("given twice");
  }
  return entries;
}

void Setting::read(const std::vector<std::pair<std::string, Reader>>& readers) const {
  for (const Setting& entry : entries()) {
    const std::string key = lower_case(entry.key_.substr(0, 64));
    const auto& [nearest, reader] = *std::ranges::min_element(
        readers, {}, [&](const auto& known) { return edit_distance(key, known.first); });
    if (nearest != entry.key_) {
      refuse("{}:{}: unknown key '{}'; the nearest known key is '{}'", file_, entry.line_, entry.key_,
             nearest);
    }
    if (!entry.is_null()) reader(entry);
  }
}

void Setting::reject(const std::string& cause) const {
  refuse("{}:{}: {}{}{}", file_, line_, key_, key_.empty() ? "" : ": ", cause);
}

}  // namespace troupe
