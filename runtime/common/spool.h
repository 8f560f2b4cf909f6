#pragma once

// Bytes that may be too many for memory, such as an adapter's on their way to the store.

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "runtime/common/descriptor.h"

namespace troupe {

// Anything larger is kept in a mapped file, so that the system can drop its pages.
inline constexpr size_t kMostBytesInMemory = 4 << 20;

struct SharedBytes {
  SharedBytes() = default;
  explicit SharedBytes(std::string bytes);
  SharedBytes(std::string_view view, std::shared_ptr<const void> owner)
      : view(view), owner(std::move(owner)) {}

  std::string_view view;
  std::shared_ptr<const void> owner;
};

// Only for a file that nobody changes in place, since cutting a mapped one short would end this process.
SharedBytes share_file(const std::filesystem::path& path);

// Where this process's spools put their files, which have no names. Call it before any is used. Until then
// they stay in memory.
void set_spool_folder(std::filesystem::path folder);

// Collects bytes in memory, and moves them to a file once they are too many. Any thread may use it. It blocks
// on the disk, and a full disk is an `unavailable` Error.
class Spool {
 public:
  ~Spool();

  void append(std::string_view bytes);
  // Leaves it empty.
  SharedBytes take();

 private:
  std::mutex mutex_;
  std::string memory_;
  Descriptor file_;
  size_t size_ = 0;
};

}  // namespace troupe
