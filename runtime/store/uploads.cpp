#include "runtime/store/uploads.h"

#include "runtime/common/error.h"

namespace troupe {

std::shared_ptr<Spool> Uploads::add(uint64_t id, uint64_t sent_before, const std::string& name, size_t bytes,
                                    Instant now, const Share& share) {
  Upload& upload = uploads_[id];
  upload.share = share;
  upload.last_chunk = now;
  const bool follows = upload.bytes == sent_before;
  upload.bytes += bytes;
  std::shared_ptr<Spool>& file = upload.files[name];
  if (!file) file = std::make_shared<Spool>();

  if (!follows) {
    uploads_.erase(id);
    fail(ErrorKind::unavailable, "the upload of '{}' was interrupted", name);
  }
  if (upload.bytes > kMaxBytes || upload.files.size() > kMaxFiles) {
    uploads_.erase(id);
    refuse("an upload may hold {} files and {} GiB", kMaxFiles, kMaxBytes >> 30);
  }
  while (const std::optional<uint64_t> loser = surplus(id)) {
    uploads_.erase(*loser);
    if (*loser == id) fail(ErrorKind::overloaded, "other uploads are using the room for them");
  }
  return file;
}

std::optional<uint64_t> Uploads::surplus(uint64_t growing) const {
  size_t total = 0;
  std::map<std::string, double> held;
  const auto count = [&](size_t bytes, const Share& share) {
    total += bytes;
    held[share.tenant] += static_cast<double>(bytes) / share.weight;
  };
  for (const auto& [id, upload] : uploads_) count(upload.bytes, upload.share);
  for (const Taken& each : taken_) count(each.files.expired() ? 0 : each.bytes, each.share);
  if (total <= kMaxBytes) return std::nullopt;
  uint64_t loser = growing;
  for (const auto& [id, upload] : uploads_) {
    if (held[upload.share.tenant] > held[uploads_.at(loser).share.tenant]) loser = id;
  }
  return loser;
}

std::shared_ptr<const Uploads::Files> Uploads::take(uint64_t id) {
  auto upload = uploads_.extract(id);
  if (!upload) fail(ErrorKind::unavailable, "the upload was interrupted");
  auto files = std::make_shared<const Files>(std::move(upload.mapped().files));
  taken_.push_back({files, upload.mapped().bytes, upload.mapped().share});
  return files;
}

void Uploads::drop_idle(Instant now) {
  std::erase_if(taken_, [](const Taken& each) { return each.files.expired(); });
  std::erase_if(uploads_, [&](const auto& each) { return now - each.second.last_chunk > kIdleLimit; });
}

}  // namespace troupe
