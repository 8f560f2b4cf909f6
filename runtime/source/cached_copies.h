#pragma once

// What the hub's cache and the cache of S3 hold, for people to list and remove.

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

namespace troupe::source {

// One version of a model or an adapter.
struct CachedCopy {
  std::vector<std::string> sources;  // what names it, the plainest first
  std::filesystem::path folder;
  uint64_t bytes = 0;  // with the files that it shares with other versions
  std::chrono::system_clock::time_point used;
  bool in_use = false;  // by a process that is running
};

std::vector<CachedCopy> list_cached_copies();

// Whether `source` is this copy's, or names its repository with no revision, or a prefix above it.
bool is_copy_of(const CachedCopy& copy, const std::string& source);

// Deletes it, with the files that no other version shares. Returns the bytes freed.
uint64_t remove_cached_copy(const CachedCopy& copy);
// Deletes the files of downloads that broke off before `time`. Returns the bytes freed.
uint64_t remove_broken_downloads(std::chrono::system_clock::time_point time);

// Shows the copy that holds `folder` as in use, until this process ends.
void hold_cached_copy(const std::filesystem::path& folder);

}  // namespace troupe::source
