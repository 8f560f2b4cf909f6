#pragma once

// Where an adapter's files lie in a folder that PEFT or a trainer saved. Paths are relative to that folder.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace troupe {

// N, if a folder's name is checkpoint-N.
std::optional<uint64_t> checkpoint_step(std::string_view name);

class SavedFiles {
 public:
  // A folder with no adapter_config.json stands for its last checkpoint-N, or for its only subfolder that has
  // one. Throws not_found for a missing folder, and refuses one with no adapter or with several.
  explicit SavedFiles(std::filesystem::path folder);

  std::filesystem::path config() const;
  // Empty if there are none.
  std::filesystem::path weights() const;
  [[noreturn]] void refuse_missing_weights() const;
  // The tokenizer's files and the like, by the names that they have in the adapter's content.
  std::map<std::string, std::filesystem::path> text() const;
  // Tells the user which subfolder was taken, if any was.
  std::optional<std::string> warning() const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path subfolder_;
};

// The same warning, for the `folder` that a download of `source` gave.
std::optional<std::string> checkpoint_warning(std::string_view source, const std::filesystem::path& folder);

}  // namespace troupe
