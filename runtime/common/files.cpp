#include "runtime/common/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/common/error.h"

namespace troupe {
namespace {

// O_NONBLOCK: opening a named pipe must not wait for a writer.
constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;

// Opens one part of the path at a time, since O_NOFOLLOW guards only the last, and openat2 needs Linux 5.6.
int open_without_links(const std::filesystem::path& path) {
  int descriptor = AT_FDCWD;
  for (auto part = path.begin(); part != path.end() && descriptor != -1; ++part) {
    const int flags = std::next(part) == path.end() ? kReadFlags : O_PATH | O_DIRECTORY | O_CLOEXEC;
    const int parent = std::exchange(descriptor, openat(descriptor, part->c_str(), flags | O_NOFOLLOW));
    if (parent != AT_FDCWD) close(parent);
  }
  return descriptor;
}

struct OpenFile {
  explicit OpenFile(const std::filesystem::path& path) : OpenFile(path, open(path.c_str(), kReadFlags)) {}
  OpenFile(const std::filesystem::path& path, int opened) : descriptor(opened) {
    if (!descriptor) fail_to_read(path);
    struct stat status {};
    if (fstat(descriptor.get(), &status) != 0 || !S_ISREG(status.st_mode))
      refuse("cannot read {}: it is not a regular file", path.string());
    size = status.st_size;
  }

  Descriptor descriptor;
  size_t size = 0;
};

// Reads no more than the file had when it was opened.
void read_pieces(const OpenFile& file, const std::filesystem::path& path, size_t max_bytes,
                 const PieceReader& take) {
  if (file.size > max_bytes) refuse("{} has {} bytes; the limit is {}", path.string(), file.size, max_bytes);
  std::string piece(std::min<size_t>(file.size, 1 << 20), '\0');
  for (size_t done = 0; done < file.size;) {
    const ssize_t count = read(file.descriptor.get(), piece.data(), std::min(piece.size(), file.size - done));
    if (count < 0) fail_to_read(path);
    if (count == 0) return;
    take(std::string_view(piece).substr(0, count));
    done += count;
  }
}

}  // namespace

bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

void fail_to_read(const std::filesystem::path& path, int cause) {
  fail(cause == ENOENT ? ErrorKind::not_found : ErrorKind::invalid, "cannot read {}: {}", path.string(),
       std::strerror(cause));
}

std::string read_file(const std::filesystem::path& path, size_t max_bytes) {
  const OpenFile file(path);
  std::string content;
  content.reserve(file.size <= max_bytes ? file.size : 0);
  read_pieces(file, path, max_bytes, [&](std::string_view piece) { content += piece; });
  return content;
}

void read_resolved_file(const std::filesystem::path& path, const std::filesystem::path& real,
                        size_t max_bytes, const PieceReader& take) {
  read_pieces(OpenFile(path, open_without_links(real)), path, max_bytes, take);
}

bool write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count < 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

bool is_lfs_pointer(std::string_view content) { return content.starts_with("version https://git-lfs"); }

void refuse_lfs_pointer(std::string_view content, std::string_view what) {
  if (is_lfs_pointer(content)) {
    refuse("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", what);
  }
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const OpenFile file(path);
  if (file.size == 0) return;
  void* address = mmap(nullptr, file.size, PROT_READ, MAP_PRIVATE, file.descriptor.get(), 0);
  if (address == MAP_FAILED) fail_to_read(path);
  bytes_ = {static_cast<const char*>(address), file.size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_memory() const {
  madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

}  // namespace troupe
