#pragma once

// Who may do what.

#include <map>
#include <mutex>

#include "cluster/http/options.h"
#include "cluster/http/transport/exchange.h"
#include "runtime/common/sha256.h"

namespace troupe::http {

enum class Access {
  open,     // no key
  read,     // any key
  metered,  // any key, within its rate limit
  admin,
};

bool may_use(const Tenant& tenant, std::string_view adapter);

// Any thread may call it.
class Gate {
 public:
  explicit Gate(const Options& options);

  // The caller, or a Problem is thrown. With no keys set, everybody is one tenant with no name.
  const Tenant& admit(const RequestHead& head, Access access) const;
  // Counts a request. If that would exceed the tenant's rate: the seconds until it won't.
  std::optional<int> charge(const Tenant& tenant, Clock::time_point now);
  // Whether pages from `origin` may read our replies.
  bool shares_with(std::string_view origin) const;

 private:
  struct Bucket {
    double requests;
    Clock::time_point filled;
  };

  const Tenant& holder_of_key(const RequestHead& head) const;
  void check_keyless(const RequestHead& head, Access access) const;

  std::map<Sha256, Tenant> tenants_;  // by the key's hash, so that a look-up's time tells nothing of a key
  const Tenant anybody_;
  std::vector<std::string> allowed_origins_;
  std::mutex mutex_;
  std::map<const Tenant*, Bucket> buckets_;
};

}  // namespace troupe::http
