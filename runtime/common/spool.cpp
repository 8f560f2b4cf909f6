#include "runtime/common/spool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <functional>
#include <thread>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

std::filesystem::path spool_folder;

[[noreturn]] void fail_to_spool() {
  fail(ErrorKind::unavailable, "cannot write in {}: {}", spool_folder.string(), std::strerror(errno));
}

// Freeing a large file's pages takes seconds, and its last user may be an actor or a connection's loop.
void release_elsewhere(const std::function<void()>& release) {
  try {
    std::thread(release).detach();
  } catch (const std::system_error&) {
    release();
  }
}

SharedBytes map_bytes(const Descriptor& file, size_t size) {
  // Nothing writes to it, but a network card may ask for that right when it registers the memory.
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (address == MAP_FAILED)
    fail(ErrorKind::unavailable, "cannot map {} bytes: {}", size, std::strerror(errno));
  madvise(address, size, MADV_SEQUENTIAL);
  return {{static_cast<const char*>(address), size},
          {address, [size](void* start) { release_elsewhere([=] { munmap(start, size); }); }}};
}

Descriptor open_nameless_file() {
  std::string name = spool_folder / "spool-XXXXXX";
  Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (!file) fail_to_spool();
  unlink(name.c_str());
  return file;
}

}  // namespace

SharedBytes::SharedBytes(std::string bytes) {
  auto kept = std::make_shared<const std::string>(std::move(bytes));
  view = *kept;
  owner = std::move(kept);
}

SharedBytes share_file(const std::filesystem::path& path) {
  std::error_code unreadable;  // which read_file reports
  const size_t size = std::filesystem::file_size(path, unreadable);
  if (unreadable || size <= kMostBytesInMemory) return SharedBytes(read_file(path, SIZE_MAX));
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_to_read(path);
  return map_bytes(file, lseek(file.get(), 0, SEEK_END));
}

void set_spool_folder(std::filesystem::path folder) { spool_folder = std::move(folder); }

Spool::~Spool() {
  if (file_)
    release_elsewhere([file = std::make_shared<Descriptor>(std::move(file_))] { *file = Descriptor(); });
}

void Spool::append(std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  if (!file_ && (memory_.size() + bytes.size() <= kMostBytesInMemory || spool_folder.empty())) {
    memory_ += bytes;
    return;
  }
  if (!file_) file_ = open_nameless_file();
  if (!write_all(file_, memory_) || !write_all(file_, bytes)) fail_to_spool();
  size_ += memory_.size() + bytes.size();
  std::string().swap(memory_);
}

SharedBytes Spool::take() {
  const std::lock_guard lock(mutex_);
  if (!file_) return SharedBytes(std::exchange(memory_, {}));
  return map_bytes(std::exchange(file_, Descriptor()), std::exchange(size_, 0));
}

}  // namespace troupe
