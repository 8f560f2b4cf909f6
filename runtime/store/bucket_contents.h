#pragma once

#include <mutex>

#include "runtime/policy/lru.h"
#include "runtime/store/layout.h"

namespace troupe {

namespace source {
class Bucket;
}

// Contents as objects of an S3 bucket. Any thread may call it, and each call blocks.
class BucketContents {
 public:
  // Downloads pass through `scratch`.
  BucketContents(const std::string& address, std::filesystem::path scratch);
  ~BucketContents();

  // No name is made twice. So a head that has lost the lead, and deletes an object late, can't hit one that
  // another has stored since.
  static std::string new_object_name(const std::string& content);

  void put(const std::string& object, std::string_view bytes) const;
  // Checks the bytes against the hash.
  SharedBytes get(const std::string& object, const std::string& content);
  // Logs a failure, which costs only room.
  void remove(const std::string& object);
  // Caches the bytes for get(), since a content is read several times when it is first used.
  void keep_at_hand(const std::string& object, const SharedBytes& bytes);

 private:
  static constexpr uint64_t kBytesAtHand = 256 << 20;

  const std::unique_ptr<source::Bucket> bucket_;
  const std::filesystem::path scratch_;
  std::mutex mutex_;
  Lru<SharedBytes> at_hand_{kBytesAtHand};
};

// The name of the content's object. Empty if it is not in the bucket.
std::string object_of(Database& catalogue, const std::string& content);

}  // namespace troupe
