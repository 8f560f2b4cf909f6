// Who may do what.
#pragma once

#include "cluster/http/key_ring.h"

namespace troupe::http {

enum class Access {
  open,     // no key
  read,     // any key
  metered,  // any key, within its rate limits
  steer,    // any key; with no keys set, as admin
  admin,
  owner,  // an admin with no limit on its adapters
};

// From the header `Authorization: Bearer KEY`.
std::optional<std::string_view> key_of(const RequestHead& head);

// The caller, or a Problem is thrown. With no keys set, everybody is one tenant with no name.
TenantPointer admit(const RequestHead& head, Access access, const KeyRing::Match& match,
                    const Options& options);

// Whether pages from `origin` may read our replies.
bool shares_with(const Options& options, std::string_view origin);

// Whether it may see every tenant's usage and traffic.
bool oversees_all(const Tenant& tenant);

bool through_proxy(const RequestHead& head);

}  // namespace troupe::http
