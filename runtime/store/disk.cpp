#include "runtime/store/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int cause = errno) {
  fail(ErrorKind::unavailable, "cannot write {}: {}", path.string(), std::strerror(cause));
}

}  // namespace

void write_durably(const std::filesystem::path& file, std::string_view bytes,
                   const std::filesystem::path& scratch) {
  create_folders_durably(file.parent_path());
  std::string partial = (scratch.empty() ? file.parent_path() : scratch) / "partial-XXXXXX";
  const Descriptor out(mkostemp(partial.data(), O_CLOEXEC));
  if (!out) fail_to_write(file);
  if (!write_all(out, bytes) || fsync(out.get()) != 0 || rename(partial.c_str(), file.c_str()) != 0) {
    const int cause = errno;
    unlink(partial.c_str());
    fail_to_write(file, cause);
  }
  sync_folder(file.parent_path());
}

void write_scratch_file(const std::filesystem::path& file, std::string_view bytes) {
  const Descriptor out(open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!out || !write_all(out, bytes)) fail_to_write(file);
}

void create_folders_durably(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (folder.empty() || std::filesystem::is_directory(folder, ignored)) return;
  create_folders_durably(folder.parent_path());
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) fail_to_write(folder);
  sync_folder(folder.parent_path());
}

void sync_folder(const std::filesystem::path& folder) {
  const Descriptor entries(open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!entries || fsync(entries.get()) != 0) fail_to_write(folder);
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent) {
  create_folders_durably(parent);
  std::string name = parent / "troupe-XXXXXX";
  if (!mkdtemp(name.data())) fail_to_write(parent);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Descriptor try_lock_file(const std::filesystem::path& file) {
  Descriptor lock(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock) fail_to_write(file);
  // The locked range's length is the holder's process id. Unlike an id written in the file, it ends with the
  // lock.
  flock range{.l_type = F_WRLCK, .l_len = getpid()};
  if (fcntl(lock.get(), F_OFD_SETLK, &range) == 0) return lock;
  if (errno != EAGAIN) fail_to_write(file);
  return Descriptor();
}

int lock_holder(const std::filesystem::path& file) {
  const Descriptor probe(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  flock range{.l_type = F_WRLCK};
  const bool held = probe && fcntl(probe.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  return held ? static_cast<int>(range.l_len) : 0;
}

}  // namespace troupe
