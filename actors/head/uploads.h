#pragma once

#include <map>

#include "actors/protocol/messages.h"
#include "runtime/policy/clock.h"

namespace troupe {

// Adapters' files on their way from clients, in memory.
class Uploads {
 public:
  using Files = std::map<std::string, std::string>;
  static constexpr size_t kMaxBytes = size_t{4} << 30;  // of all uploads together
  static constexpr size_t kMaxFiles = 64;
  static constexpr Seconds kIdleLimit{60};

  // Drops the upload and throws if it is over a limit.
  void add(const wire::UploadChunk& chunk, Instant now);
  // Throws if it has been dropped.
  Files take(uint64_t id);
  void drop_idle(Instant now);

 private:
  struct Upload {
    Files files;
    size_t bytes = 0;
    Instant last_chunk;
  };

  std::map<uint64_t, Upload> uploads_;
};

}  // namespace troupe
