#pragma once

#include <cstdio>
#include <memory>

#include "runtime/source/source.h"

namespace troupe::source {

// Opens or creates a file, for the kind of lock that Hugging Face's client takes. It ends with this object.
class FileLock {
 public:
  enum Mode { shared, exclusive };

  explicit FileLock(const std::filesystem::path& path);

  bool try_take(Mode mode);
  // Waits until it is free or the fetch is cancelled.
  void take(Mode mode, const FetchOptions& options);
  int descriptor() const { return fileno(file_.get()); }

 private:
  [[noreturn]] void fail_to_lock() const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace troupe::source
