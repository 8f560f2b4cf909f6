#pragma once

// Files that survive a crash, and locks that don't.

#include <filesystem>
#include <string_view>

#include "runtime/common/descriptor.h"

namespace troupe {

// These throw Error(unavailable) with the path and the system's reason.

// Afterwards the file is whole and on disk; after a failure or a crash it is as it was. Only its owner may
// read it. The bytes pass through a file in `scratch`, by default the file's own folder.
void write_durably(const std::filesystem::path& file, std::string_view bytes,
                   const std::filesystem::path& scratch = {});
// For a file that need not outlast a crash.
void write_scratch_file(const std::filesystem::path& file, std::string_view bytes);
void create_folders_durably(const std::filesystem::path& folder);
void sync_folder(const std::filesystem::path& folder);

// A new folder within `parent`, deleted with this object.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// An exclusive lock that lasts as long as the result, which is empty if another holds the lock.
Descriptor try_lock_file(const std::filesystem::path& file);
// The id of the process that holds the lock, or 0.
int lock_holder(const std::filesystem::path& file);

}  // namespace troupe
