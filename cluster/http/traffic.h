#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "cluster/http/transport/exchange.h"
#include "runtime/common/json.h"

namespace troupe::http {

inline constexpr int kClientLeftStatus = 499;  // as nginx logs it

// The generating calls that have ended at this front in the last minutes, for the page. Any thread may call
// it.
class Traffic {
 public:
  struct Ended {
    std::string tenant;
    std::string adapter;
    std::string fingerprint;  // empty if it never started
    int status = 0;
    int64_t tokens = 0;  // generated
    std::optional<double> first_token_seconds;
    double seconds = 0;
    Clock::time_point at;
    // Of its finished answers.
    int64_t finished_tokens = 0;
    int64_t steps = 0;
  };

  static constexpr auto kWindow = std::chrono::minutes(5);
  static constexpr size_t kMaxCalls = 50'000;  // beyond which the window shrinks
  static constexpr size_t kMaxRows = 100;

  void add(Ended call);
  // In all, by tenant and by adapter, the busiest first. With `tenant`, of its calls alone.
  Json report(const std::optional<std::string>& tenant, Clock::time_point now) const;
  // The busiest adapters, each with the fingerprint that last answered for it.
  std::map<std::string, std::string> busy_adapters(Clock::time_point now) const;

 private:
  // A copy, so that nobody waits while it is added up.
  std::deque<std::shared_ptr<const Ended>> snapshot() const;

  const Clock::time_point began_ = Clock::now();
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<const Ended>> calls_;
  mutable std::map<std::string, std::string> busy_;
  mutable Clock::time_point busy_good_until_;
};

}  // namespace troupe::http
