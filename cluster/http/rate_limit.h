#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "cluster/http/transport/exchange.h"

namespace troupe::http {

// A bucket for each tenant, which holds a minute's worth and fills evenly. A rate of 0 is no limit. Any
// thread may call it.
class RateLimit {
 public:
  // Takes the amount if the bucket holds at least 1, or else gives the seconds until it will.
  std::optional<int> try_take(const std::string& tenant, double per_minute, double amount,
                              Clock::time_point now);
  // Takes it even into debt, for work that is under way.
  void take(const std::string& tenant, double per_minute, double amount, Clock::time_point now);

 private:
  struct Bucket {
    double level;
    Clock::time_point filled;
  };

  double& level_of(const std::string& tenant, double per_minute, Clock::time_point now);

  std::mutex mutex_;
  std::map<std::string, Bucket> buckets_;
};

}  // namespace troupe::http
