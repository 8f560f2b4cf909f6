#include "cluster/http/rate_limit.h"

#include <algorithm>
#include <cmath>

namespace troupe::http {

std::optional<int> RateLimit::try_take(const std::string& tenant, double per_minute, double amount,
                                       Clock::time_point now) {
  if (per_minute == 0) return std::nullopt;
  const std::lock_guard lock(mutex_);
  double& level = level_of(tenant, per_minute, now);
  if (level < 1) return static_cast<int>(std::min(std::ceil((1 - level) / (per_minute / 60)), 1e9));
  level -= amount;
  return std::nullopt;
}

void RateLimit::take(const std::string& tenant, double per_minute, double amount, Clock::time_point now) {
  if (per_minute == 0) return;
  const std::lock_guard lock(mutex_);
  level_of(tenant, per_minute, now) -= amount;
}

double& RateLimit::level_of(const std::string& tenant, double per_minute, Clock::time_point now) {
  const double capacity = std::max(1.0, per_minute);
  Bucket& bucket = buckets_.try_emplace(tenant, Bucket{capacity, now}).first->second;
  now = std::max(now, bucket.filled);
  const double seconds = std::chrono::duration<double>(now - bucket.filled).count();
  bucket = {std::min(capacity, bucket.level + seconds * per_minute / 60), now};
  return bucket.level;
}

}  // namespace troupe::http
