#pragma once

// From an untrusted folder to content.

#include <filesystem>

#include "runtime/adapter/content.h"

namespace troupe {

// The folder's links are resolved once, so that swapping one later can't lead a read to an unchecked place.
struct AdapterFolder {
  explicit AdapterFolder(std::filesystem::path given);

  std::filesystem::path path;  // for messages
  std::filesystem::path real;  // empty if it can't be resolved
  bool is_private = false;     // nobody else writes in it
};

// Reads the SavedFiles of a folder, and refuses weights of more than `max_bytes`. Meanwhile it needs twice
// their size on the disk, and for a pickle as much again in memory.
AdapterContent import_adapter(const AdapterFolder& source, size_t max_bytes);
AdapterContent import_adapter(const std::filesystem::path& folder, size_t max_bytes = kMaxContentBytes);

// The most that import_adapter may make of the folder's weights, judged by their file's size.
size_t weight_bytes_at_most(const std::filesystem::path& folder);

// As read_file, but a link is followed only within `folder`, or to the blobs of the hub cache that holds it.
// Any other is a forbidden Error.
std::string read_adapter_file(const AdapterFolder& folder, const std::filesystem::path& name,
                              size_t max_bytes);

}  // namespace troupe
