#include "actors/head/uploads.h"

#include "runtime/common/error.h"

namespace troupe {

void Uploads::add(const wire::UploadChunk& chunk, Instant now) {
  Upload& upload = uploads_[chunk.upload];
  upload.last_chunk = now;
  const bool follows = upload.bytes == chunk.sent_before;
  upload.bytes += chunk.part.bytes.size();
  std::string& file = upload.files[chunk.part.name];
  size_t total = 0;
  for (const auto& [id, each] : uploads_) total += each.bytes;

  if (!follows) {
    take(chunk.upload);
    fail(ErrorKind::unavailable, "the upload of '{}' was interrupted", chunk.part.name);
  }
  if (upload.bytes > kMaxBytes || upload.files.size() > kMaxFiles) {
    take(chunk.upload);
    refuse("an upload may hold {} files and {} GiB", kMaxFiles, kMaxBytes >> 30);
  }
  if (total > kMaxBytes) {
    take(chunk.upload);
    fail(ErrorKind::overloaded, "other uploads are using the room for them");
  }
  file += chunk.part.bytes;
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
