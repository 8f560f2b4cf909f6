#include "runtime/source/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstring>

#include "runtime/common/error.h"
#include "runtime/source/http.h"

namespace troupe::source {

FileLock::FileLock(const std::filesystem::path& path)
    : path_(path), file_(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  if (!file_) fail_to_lock();
}

bool FileLock::try_take(Mode mode) {
  if (flock(descriptor(), (mode == shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail_to_lock();
  return false;
}

void FileLock::take(Mode mode, const FetchOptions& options) {
  while (!try_take(mode)) pause_for(std::chrono::milliseconds(50), options);
}

void FileLock::fail_to_lock() const {
  fail(ErrorKind::unavailable, "cannot lock {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace troupe::source
