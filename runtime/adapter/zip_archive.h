#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace troupe {

// An untrusted zip file in memory, which must outlive it. Errors begin with `what`.
class ZipArchive {
 public:
  ZipArchive(std::string_view file, std::string_view what);
  ~ZipArchive();

  std::string first_name() const;
  bool has(const std::string& name) const;
  // Unpacked, as the archive claims it. Check it before read(), which allocates that much.
  size_t size_of(const std::string& name) const;
  // Call it once for an entry: the reads together may not exceed the file.
  std::string read(const std::string& name);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe
