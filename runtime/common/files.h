#pragma once

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/common/descriptor.h"

namespace troupe {

// A clone made without Git LFS holds a few lines of text in place of each large file.
bool is_lfs_pointer(std::string_view content);
void refuse_lfs_pointer(std::string_view content, std::string_view what);

// Compares only the paths' text, so resolve their links first. False if either is empty.
bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

using PieceReader = std::function<void(std::string_view)>;

// False, with errno set, if it fails.
bool write_all(const Descriptor& file, std::string_view bytes);

// These throw an Error that names the file: not_found if it is missing, invalid if it is unreadable.

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int cause = errno);

// Refuses a file longer than `max_bytes`.
std::string read_file(const std::filesystem::path& path, size_t max_bytes);

// For a `path` that was resolved to `real` and checked. Fails if a part of `real` has become a link since.
void read_resolved_file(const std::filesystem::path& path, const std::filesystem::path& real,
                        size_t max_bytes, const PieceReader& take);

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }
  // Takes what has been read out of this process's resident memory. It stays readable.
  void release_memory() const;

 private:
  std::string_view bytes_;
};

}  // namespace troupe
