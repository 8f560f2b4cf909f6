#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/common/spool.h"
#include "runtime/policy/clock.h"
#include "runtime/policy/share.h"

namespace troupe {

// Adapters' files on their way from clients.
class Uploads {
 public:
  using Files = std::map<std::string, std::shared_ptr<Spool>>;
  static constexpr size_t kMaxBytes = size_t{4} << 30;  // of all uploads together
  static constexpr size_t kMaxFiles = 64;
  static constexpr std::chrono::seconds kIdleLimit{60};

  // Counts more bytes of the file, and returns where to append them. Drops the upload and throws if it is
  // over a limit, or if `sent_before`, which counts the bytes of all its files, shows a gap. With no room,
  // the tenant that holds the most for its weight loses one.
  std::shared_ptr<Spool> add(uint64_t id, uint64_t sent_before, const std::string& name, size_t bytes,
                             Instant now, const Share& share = {});
  // Throws if it has been dropped. The files count against the limit until they are freed, on any thread.
  std::shared_ptr<const Files> take(uint64_t id);
  void drop_idle(Instant now);
  void drop(uint64_t id) { uploads_.erase(id); }

 private:
  struct Upload {
    Files files;
    size_t bytes = 0;
    Instant last_chunk;
    Share share;
  };

  struct Taken {
    std::weak_ptr<const Files> files;
    size_t bytes = 0;
    Share share;
  };

  // The upload to drop, unless all fit. It is `growing` if no other tenant holds more for its weight.
  std::optional<uint64_t> surplus(uint64_t growing) const;

  std::map<uint64_t, Upload> uploads_;
  std::vector<Taken> taken_;
};

}  // namespace troupe
