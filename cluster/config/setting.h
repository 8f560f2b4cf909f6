#pragma once

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe {

// A value in a YAML file. Whatever it refuses, it refuses with the file, the line and the key.
class Setting {
 public:
  using Reader = std::function<void(const Setting&)>;

  // The whole of a file.
  static Setting load(const std::filesystem::path& file);

  const std::string& key() const { return key_; }
  // In any letter case, and with '-' for '_'.
  bool has_key(std::string_view known) const;
  bool is_null() const { return node_.IsNull(); }

  std::string text() const;
  bool flag() const;
  int64_t integer(int64_t min, int64_t max) const;
  double number(double min, double max) const;
  // A list of texts, or one text.
  std::vector<std::string> texts() const;
  Json json() const;
  std::vector<Setting> items() const;
  // Of a mapping, with those that it merges through `<<`. Refuses a repeated key.
  std::vector<Setting> entries() const;
  // Hands each entry that has a value to its key's reader. Refuses other keys, and suggests the nearest.
  // Keys that begin with "x-" only hold anchors, as in Compose's files.
  void read(const std::vector<std::pair<std::string, Reader>>& readers) const;

  // For a key of this mapping whose default would surprise someone who left its value out.
  void warn_if_blank(std::string_view key, std::string_view effect) const;
  [[noreturn]] void reject(const std::string& cause) const;

  // Calls `function`, and gives any refusal this value's place.
  template <class Function>
  auto located(Function function) const {
    try {
      return function();
    } catch (const Error& error) {
      reject(error.what());
    }
  }
  template <class Parser>
  auto parsed(Parser parser) const {
    return located([&parser, given = text()] { return parser(given); });
  }

 private:
  void warn(std::string_view cause) const;

  Setting(const YAML::Node& node, std::string file, int line, std::string key)
      : node_(node), file_(std::move(file)), line_(line), key_(std::move(key)) {}

  const YAML::Node node_;  // assigning to a Node would change the document
  std::string file_;
  int line_;
  std::string key_;
};

}  // namespace troupe
