#pragma once

#include <chrono>
#include <mutex>

#include "runtime/common/error.h"
#include "runtime/policy/lru.h"

namespace troupe {

// Keeps for a minute why a source gave no adapter, so that a client's mistyped name doesn't use up the hub's
// rate limit. An outage is not kept. Any thread may call it.
class RecentRefusals {
 public:
  template <class Import>
  auto unless_refused(const std::string& source, Import import) {
    {
      const std::lock_guard lock(mutex_);
      const Refusal* last = refusals_.peek(source);
      if (last && Clock::now() < last->until) throw Error(last->error);
    }
    try {
      return import();
    } catch (const Error& error) {
      const ErrorKind kind = error.kind();
      const std::lock_guard lock(mutex_);
      if (kind == ErrorKind::not_found || kind == ErrorKind::forbidden || kind == ErrorKind::invalid)
        refusals_.put(source, {error, Clock::now() + std::chrono::minutes(1)});
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Refusal {
    Error error;
    Clock::time_point until;
  };

  std::mutex mutex_;
  Lru<Refusal> refusals_{4096};
};

}  // namespace troupe
