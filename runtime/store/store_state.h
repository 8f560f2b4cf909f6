#pragma once

// What the two halves of Store share: store.cpp has the names, and contents.cpp the files.

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "runtime/common/descriptor.h"
#include "runtime/store/bucket_contents.h"
#include "runtime/store/store.h"

namespace troupe {

// Counts leases, which may outlive the store.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  // Empty if the content is being collected.
  ContentLease take(const std::string& content, uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (condemned_.contains(content)) return nullptr;
    ++counts_[content];
    return {new LeasedContent{content, bytes}, [self = shared_from_this()](const LeasedContent* lease) {
              const std::unique_ptr<const LeasedContent> owned(lease);
              const std::lock_guard lock(self->mutex_);
              if (--self->counts_[lease->content] == 0) self->counts_.erase(lease->content);
            }};
  }

  // Drops the leased ones from `contents`. The rest can't be leased until the next call.
  void condemn(std::vector<std::string>& contents) {
    const std::lock_guard lock(mutex_);
    std::erase_if(contents, [&](const std::string& content) { return counts_.contains(content); });
    condemned_ = {contents.begin(), contents.end()};
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, int> counts_;
  std::unordered_set<std::string> condemned_;
};

struct Store::State {
  State(const std::filesystem::path& folder, const StoreOptions& options);

  // Empty unless the content is in a bucket.
  std::string object_for(const std::string& content);
  std::vector<std::string> collect(std::vector<std::string> unused, std::vector<std::string>& objects);

  StoreLayout layout;
  Descriptor owner;
  Catalogue catalogue;
  const bool has_objects;  // whether the catalogue has the table `objects`
  std::optional<BucketContents> bucket;
  std::shared_ptr<Leases> leases = std::make_shared<Leases>();
};

}  // namespace troupe
