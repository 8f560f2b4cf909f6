#pragma once

#include <filesystem>
#include <string_view>

namespace troupe::test {

// A path in the checkout, such as "tests/data/models".
std::filesystem::path source_path(std::string_view relative);

// A new folder that is deleted with this object.
class TempFolder {
 public:
  explicit TempFolder(const std::filesystem::path& within);
  TempFolder() : TempFolder(std::filesystem::temp_directory_path()) {}
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Creates the file and its parents.
  std::filesystem::path write(std::string_view relative, std::string_view content) const;

 private:
  std::filesystem::path path_;
};

}  // namespace troupe::test
