#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "cluster/http/options.h"
#include "cluster/http/transport/exchange.h"

namespace troupe::http {

using TenantPointer = std::shared_ptr<const Tenant>;

// The tenants, by their keys: those of nodes.yaml, and a copy of the stored ones, which is good for
// kTenantLease. Any thread may call it.
class KeyRing {
 public:
  struct Match {
    TenantPointer tenant;  // null if the key is nobody's
    bool keyless = false;  // there are no tenants
    enum class Copy { missing, stale, good } copy = Copy::good;
  };

  void declare(const std::vector<Tenant>& tenants);
  std::vector<Tenant> declared() const;

  // A key that is not in the copy makes that stale, since it may be new.
  Match find(std::optional<std::string_view> key, Clock::time_point now) const;

  uint64_t revision() const;
  void renew(const client::TenantList& list, Clock::time_point asked);
  // While the head is away the copy stands, and no request waits for it.
  void note_failure(Clock::time_point now);

 private:
  // By the key's hash, so that a look-up's time tells nothing of a key.
  using Holders = std::map<std::string, TenantPointer>;

  mutable std::mutex mutex_;
  Holders declared_;
  Holders stored_;
  uint64_t revision_ = 0;
  bool head_away_ = false;

  Clock::time_point good_until_;
};

}  // namespace troupe::http
