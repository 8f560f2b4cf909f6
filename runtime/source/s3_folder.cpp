#include <optional>

#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/blob_cache.h"
#include "runtime/source/bucket.h"
#include "runtime/source/cache_pruning.h"
#include "runtime/source/environment.h"
#include "runtime/source/remote_folder.h"

namespace troupe::source {
namespace {

constexpr size_t kMaxObjects = 100'000;
// The store keeps its own copy of an adapter, whereas a model is read from here at every start.
constexpr std::chrono::hours kAdapterCacheTime{24};

std::string reference_of(const Bucket& bucket) { return sha256_hex(bucket.identity({})); }

class S3Folder : public RemoteFolder {
 public:
  S3Folder(const std::string& address, Content content, const FetchOptions& options)
      : options_(options),
        address_(address),
        bucket_(address, options),
        cache_(s3_cache_root(content), bucket_.bucket_name()) {
    if (content == Content::adapter)
      in_use_ = prune_and_hold(s3_cache_root(content), kAdapterCacheTime, options);
    for (const Bucket::Object& object : bucket_.list(kMaxObjects)) {
      if (!is_plain_path(object.name)) continue;
      files.insert(object.name);
      objects_[object.name] = object;
    }
    std::string version;
    for (const auto& [name, object] : objects_) version += sha256_hex(bucket_.identity(object));
    local = cache_.snapshot(sha256_hex(version));
  }

  uint64_t fetch(const std::string& name, uint64_t max_bytes) override {
    if (!objects_.contains(name)) fail(ErrorKind::not_found, "{} of {} is missing", name, address_);
    const Bucket::Object& object = objects_.at(name);
    check_download_size(name, object.size, max_bytes);
    const Blob blob{.name = sha256_hex(bucket_.identity(object)),
                    .size = object.size,
                    .request = bucket_.request_for(object)};
    bucket_.check(cache_.place(blob, local / name, options_), name);
    return object.size;
  }

  void finish() override { cache_.set_reference(reference_of(bucket_), {local.filename(), address_}); }

 private:
  FetchOptions options_;
  std::string address_;
  Bucket bucket_;
  BlobCache cache_;
  std::optional<FileLock> in_use_;
  std::map<std::string, Bucket::Object> objects_;
};

}  // namespace

std::filesystem::path s3_cache_root(Content content) {
  return user_cache_folder() / "troupe" / (content == Content::model ? "s3" : "s3-adapters");
}

std::unique_ptr<RemoteFolder> open_s3_folder(const std::string& address, Content content,
                                             const FetchOptions& options) {
  return std::make_unique<S3Folder>(address, content, options);
}

std::filesystem::path cached_s3_folder(const std::string& address, Content content) {
  // An adapter's copy may be pruned at any time.
  if (content == Content::adapter) return {};
  const Bucket bucket(address);
  const BlobCache cache(s3_cache_root(content), bucket.bucket_name());
  const std::string snapshot = cache.reference(reference_of(bucket)).snapshot;
  return snapshot.empty() ? "" : cache.snapshot(snapshot);
}

}  // namespace troupe::source
