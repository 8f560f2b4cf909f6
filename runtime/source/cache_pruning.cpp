#include "runtime/source/cache_pruning.h"

namespace troupe::source {
namespace {

namespace fs = std::filesystem;

// Removes the entries that are stale, links to nothing or empty folders, from the bottom up.
void remove_stale(const fs::path& folder, fs::file_time_type oldest_kept) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const bool is_folder = !entry.is_symlink() && entry.is_directory();
    if (is_folder) remove_stale(entry, oldest_kept);
    if (is_folder ? is_empty(entry) : !exists(entry) || entry.last_write_time() < oldest_kept) remove(entry);
  }
}

}  // namespace

FileLock prune_and_hold(const fs::path& root, std::chrono::hours age, const FetchOptions& options) {
  create_directories(root);
  // The lock file's modification time records the last pruning.
  const fs::path mark = root.string() + ".lock";
  FileLock lock(mark);
  const auto now = fs::file_time_type::clock::now();
  if (last_write_time(mark) < now - std::chrono::hours(1) && lock.try_take(FileLock::exclusive)) {
    last_write_time(mark, now);
    remove_stale(root, now - age);
  }
  lock.take(FileLock::shared, options);
  return lock;
}

}  // namespace troupe::source
