#pragma once

#include <chrono>

#include "runtime/source/file_lock.h"

namespace troupe::source {

// Deletes what the BlobCaches under `root` haven't used for `age`, unless that was done within the hour or a
// fetch is running. Nothing there is deleted while the result lives.
FileLock prune_and_hold(const std::filesystem::path& root, std::chrono::hours age,
                        const FetchOptions& options);

}  // namespace troupe::source
