#include "runtime/store/bucket_contents.h"

#include <spdlog/spdlog.h>

#include <random>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/bucket.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

// Reports every failure as unavailable, since the store's own bucket is no fault of the client's request.
template <class Work>
void with_bucket(Work work) {
  try {
    work();
  } catch (const Error& error) {
    fail(ErrorKind::unavailable, "store_bucket: {}", error.what());
  }
}

}  // namespace

BucketContents::BucketContents(const std::string& address, std::filesystem::path scratch)
    : bucket_(std::make_unique<source::Bucket>(address, FetchOptions{.progress = false})),
      scratch_(std::move(scratch)) {}

BucketContents::~BucketContents() = default;

std::string BucketContents::new_object_name(const std::string& content) {
  std::random_device chance;
  return fmt::format("content/{}-{:08x}{:08x}", content, chance(), chance());
}

void BucketContents::put(const std::string& object, std::string_view bytes) const {
  with_bucket([&] { bucket_->put(object, bytes); });
}

SharedBytes BucketContents::get(const std::string& object, const std::string& content) {
  {
    const std::lock_guard lock(mutex_);
    if (const SharedBytes* bytes = at_hand_.use(object)) return *bytes;
  }
  const ScratchFolder folder(scratch_);
  with_bucket([&] { bucket_->get_file(object, folder.path() / content); });
  SharedBytes bytes = share_file(folder.path() / content);
  if (sha256_hex(bytes.view) != content) {
    fail(ErrorKind::internal,
         "{} in store_bucket is corrupt: it does not match its hash; add the adapter again to repair it",
         object);
  }
  keep_at_hand(object, bytes);
  return bytes;
}

void BucketContents::remove(const std::string& object) {
  {
    const std::lock_guard lock(mutex_);
    at_hand_.erase(object);
  }
  try {
    bucket_->remove(object);
  } catch (const Error& error) {
    spdlog::warn("{} stays in store_bucket, though nothing uses it: {}", object, error.what());
  }
}

// The weight is capped so that any content fits. A large one is a mapped file, and costs little memory.
void BucketContents::keep_at_hand(const std::string& object, const SharedBytes& bytes) {
  const std::lock_guard lock(mutex_);
  at_hand_.put(object, bytes, std::min<uint64_t>(bytes.view.size(), kBytesAtHand / 2));
}

std::string object_of(Database& catalogue, const std::string& content) {
  Statement row = catalogue.query("SELECT name FROM objects WHERE hash = ?", content);
  return row.next() ? row.text(0) : "";
}

}  // namespace troupe
