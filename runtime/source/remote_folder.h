#pragma once

#include <memory>
#include <set>

#include "runtime/common/error.h"
#include "runtime/source/hub_address.h"
#include "runtime/source/source.h"

namespace troupe::source {

// One version of a folder somewhere else, and its copy in a cache. Names are relative to the folder.
class RemoteFolder {
 public:
  virtual ~RemoteFolder() = default;

  // The files in it and below it.
  std::set<std::string> files;
  std::filesystem::path local;

  // Brings one of `files` into `local` and returns its size. Refuses, before downloading, more than
  // `max_bytes`.
  virtual uint64_t fetch(const std::string& name, uint64_t max_bytes) = 0;
  // Called once all that is wanted has been fetched.
  virtual void finish() {}
};

enum class Content { model, adapter };

// The hub has the repository, and not this revision.
struct MissingRevision : Error {
  using Error::Error;
};
// The hub has no such repository, or hides a private one, as it does from an expired token.
struct MissingRepository : Error {
  using Error::Error;
};

std::unique_ptr<RemoteFolder> open_hub_folder(const HubAddress& address, const FetchOptions& options);
std::unique_ptr<RemoteFolder> open_s3_folder(const std::string& address, Content content,
                                             const FetchOptions& options);

// The `local` of the last fetch that finished, or an empty path. They send nothing.
std::filesystem::path cached_hub_folder(const HubAddress& address);
std::filesystem::path cached_s3_folder(const std::string& address, Content content);

std::filesystem::path hub_cache_root();
std::filesystem::path s3_cache_root(Content content);

// Whether a name from a user or a server stays inside the folder that it is joined to.
bool is_plain_path(std::string_view path);
void check_download_size(std::string_view name, uint64_t size, uint64_t max_bytes);

}  // namespace troupe::source
