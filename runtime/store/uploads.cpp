#include "runtime/store/uploads.h"

#include "runtime/common/error.h"

namespace troupe {

void Uploads::add(uint64_t id, uint64_t sent_before, const std::string& name, const std::string& bytes,
                  Instant now) {
  Upload& upload = uploads_[id];
  upload.last_chunk = now;
  const bool follows = upload.bytes == sent_before;
  upload.bytes += bytes.size();
  std::string& file = upload.files[name];
  size_t total = 0;
  for (const auto& [other, each] : uploads_) total += each.bytes;

  if (!follows) {
    take(id);
    fail(ErrorKind::unavailable, "the upload of '{}' was interrupted", name);
  }
  if (upload.bytes > kMaxBytes || upload.files.size() > kMaxFiles) {
    take(id);
    refuse("an upload may hold {} files and {} GiB", kMaxFiles, kMaxBytes >> 30);
  }
  if (total > kMaxBytes) {
    take(id);
    fail(ErrorKind::overloaded, "other uploads are using the room for them");
  }
  file += bytes;
}

Uploads::Files Uploads::take(uint64_t id) {
  auto upload = uploads_.extract(id);
  if (!upload) fail(ErrorKind::unavailable, "the upload was interrupted");
  return std::move(upload.mapped().files);
}

void Uploads::drop_idle(Instant now) {
  std::erase_if(uploads_, [&](const auto& each) { return now - each.second.last_chunk > kIdleLimit; });
}

}  // namespace troupe
