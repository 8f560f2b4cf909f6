#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>

namespace troupe::test {

namespace fs = std::filesystem;

fs::path source_path(std::string_view relative) {
  // The variable lets test programs run on a machine that didn't build them.
  const char* root = std::getenv("TROUPE_SOURCE_DIR");
  return fs::path(root != nullptr ? root : TROUPE_SOURCE_DIR) / relative;
}

TempFolder::TempFolder(const fs::path& within) {
  std::string name = within / "troupe-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempFolder::write(std::string_view relative, std::string_view content) const {
  fs::path file = path_ / relative;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace troupe::test
