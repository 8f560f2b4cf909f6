#include "runtime/source/cached_copies.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>

#include "runtime/common/descriptor.h"
#include "runtime/source/blob_cache.h"
#include "runtime/source/remote_folder.h"

namespace troupe::source {
namespace {

namespace fs = std::filesystem;

// None if there is no such folder. Links are not followed.
std::vector<fs::path> entries_of(const fs::path& folder, bool deep = false) {
  if (!is_directory(folder)) return {};
  std::vector<fs::path> entries = deep ? std::vector<fs::path>(fs::recursive_directory_iterator(folder), {})
                                       : std::vector<fs::path>(fs::directory_iterator(folder), {});
  std::ranges::sort(entries);
  return entries;
}

// The hub's cache also holds data sets, which are none of ours.
std::vector<fs::path> repositories() {
  std::vector<fs::path> found = entries_of(hub_cache_root());
  std::erase_if(found,
                [](const fs::path& folder) { return !folder.filename().native().starts_with("models--"); });
  std::ranges::copy(entries_of(s3_cache_root(Content::model)), std::back_inserter(found));
  return found;
}

std::vector<std::string> references_to(const fs::path& snapshot) {
  const fs::path repository = snapshot.parent_path().parent_path();
  const BlobCache cache(repository.parent_path(), repository.filename());
  std::vector<std::string> names;
  for (const fs::path& file : entries_of(repository / "refs", true)) {
    const std::string name = file.lexically_relative(repository / "refs");
    if (cache.reference(name).snapshot == snapshot.filename()) names.push_back(name);
  }
  return names;
}

std::vector<std::string> sources_of(const fs::path& repository, const fs::path& snapshot) {
  std::vector<std::string> sources;
  std::string name = repository.filename();
  if (repository.parent_path() == s3_cache_root(Content::model)) {
    for (const std::string& reference : references_to(snapshot))
      sources.push_back(BlobCache(repository.parent_path(), name).reference(reference).source);
    return sources.empty() ? std::vector{"s3://" + name} : sources;
  }
  name.erase(0, name.find("--") + 2);
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  for (const std::string& revision : references_to(snapshot))
    sources.push_back(HubAddress{name, "", revision}.text());
  sources.push_back(HubAddress{name, "", snapshot.filename()}.text());
  return sources;
}

Descriptor open_folder(const fs::path& folder) {
  return Descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

CachedCopy describe_copy(const fs::path& repository, const fs::path& snapshot) {
  CachedCopy copy{sources_of(repository, snapshot), snapshot};
  std::vector<fs::path> entries = entries_of(snapshot, true);
  entries.push_back(snapshot);
  for (const fs::path& entry : entries) {
    struct stat status {};
    if (stat(entry.c_str(), &status) != 0) continue;
    const bool is_folder = S_ISDIR(status.st_mode);
    // Other programs' use shows only in a file's access time. A folder's is no guide, since this listing
    // changes it.
    const time_t used = std::max(status.st_mtime, is_folder ? 0 : status.st_atime);
    copy.used = std::max(copy.used, std::chrono::system_clock::from_time_t(used));
    copy.bytes += is_folder ? 0 : status.st_size;
    copy.in_use |=
        is_folder && flock(open_folder(entry).get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  }
  return copy;
}

// The names of the blobs that the links below `folder` lead to.
std::set<fs::path> blobs_linked_from(const fs::path& folder) {
  std::set<fs::path> blobs;
  for (const fs::path& entry : entries_of(folder, true)) {
    if (is_symlink(entry)) blobs.insert(read_symlink(entry).filename());
  }
  return blobs;
}

uint64_t remove_counting(const fs::path& path) {
  uint64_t bytes = is_regular_file(symlink_status(path)) ? file_size(path) : 0;
  for (const fs::path& entry : entries_of(path, true))
    bytes += is_regular_file(symlink_status(entry)) ? file_size(entry) : 0;
  remove_all(path);
  return bytes;
}

}  // namespace

std::vector<CachedCopy> list_cached_copies() {
  std::vector<CachedCopy> copies;
  for (const fs::path& repository : repositories()) {
    for (const fs::path& snapshot : entries_of(repository / "snapshots")) {
      if (is_directory(symlink_status(snapshot))) copies.push_back(describe_copy(repository, snapshot));
    }
  }
  return copies;
}

bool is_copy_of(const CachedCopy& copy, const std::string& source) {
  std::string wanted = source.starts_with("s3://") ? source : parse_hub_address(source)[0].text();
  if (wanted.ends_with('/')) wanted.pop_back();
  return std::ranges::any_of(copy.sources, [&](const std::string& own) {
    return own == wanted || own.starts_with(wanted + (own.starts_with("s3://") ? "/" : "@"));
  });
}

uint64_t remove_cached_copy(const CachedCopy& copy) {
  const fs::path snapshots = copy.folder.parent_path();
  const fs::path repository = snapshots.parent_path();
  // First, so that nothing takes half a copy for a whole one.
  for (const std::string& name : references_to(copy.folder)) fs::remove(repository / "refs" / name);
  const std::set<fs::path> blobs = blobs_linked_from(copy.folder);
  uint64_t bytes = remove_counting(copy.folder);
  if (is_empty(snapshots)) return bytes + remove_counting(repository);
  const std::set<fs::path> shared = blobs_linked_from(snapshots);
  for (const fs::path& blob : entries_of(repository / "blobs")) {
    if (blobs.contains(blob.filename()) && !shared.contains(blob.filename())) bytes += remove_counting(blob);
  }
  return bytes;
}

uint64_t remove_broken_downloads(std::chrono::system_clock::time_point time) {
  uint64_t bytes = 0;
  for (const fs::path& repository : repositories()) {
    for (const fs::path& file : entries_of(repository / "blobs")) {
      if (file.extension() == ".incomplete" &&
          fs::file_time_type::clock::to_sys(last_write_time(file)) < time)
        bytes += remove_counting(file);
    }
  }
  return bytes;
}

void hold_cached_copy(const fs::path& folder) {
  static std::mutex mutex;
  static std::map<fs::path, Descriptor> held;
  if (std::ranges::count(folder, "snapshots") == 0) return;
  Descriptor opened = open_folder(folder);
  // Neither failure matters to a cache that is read-only, which can't be pruned.
  flock(opened.get(), LOCK_SH);
  futimens(opened.get(), nullptr);
  const std::lock_guard lock(mutex);
  held.insert_or_assign(folder, std::move(opened));
}

}  // namespace troupe::source
