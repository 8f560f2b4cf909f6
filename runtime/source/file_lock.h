#pragma once

#include "runtime/common/descriptor.h"
#include "runtime/source/source.h"

namespace troupe::source {

// A lock on a file, of the kind that Hugging Face's client takes. It creates the file if need be. The lock
// ends with this object.
class FileLock {
 public:
  enum Mode { shared, exclusive };

  explicit FileLock(const std::filesystem::path& path);

  bool try_take(Mode mode);
  // Waits until it is free or the fetch is cancelled.
  void take(Mode mode, const FetchOptions& options);
  int descriptor() const { return file_.get(); }

 private:
  [[noreturn]] void fail_to_lock() const;

  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace troupe::source
