#pragma once

#include <memory>
#include <set>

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

// org/repo[/subfolder][@revision]
std::unique_ptr<RemoteFolder> open_hub_folder(std::string_view address, const FetchOptions& options);
// bucket[/prefix]
std::unique_ptr<RemoteFolder> open_s3_folder(std::string_view address, Content content,
                                             const FetchOptions& options);

// Whether a name from a user or a server stays inside the folder that it is joined to.
bool is_plain_path(std::string_view path);
void check_download_size(std::string_view name, uint64_t size, uint64_t max_bytes);

}  // namespace troupe::source
