#include "cluster/http/options.h"

#include <algorithm>

#include <set>

#include "actors/tenancy/tenant.h"
#include "runtime/common/error.h"

namespace troupe::http {

void check_options(const Options& options) {
  std::set<std::string_view> names;
  std::set<std::string_view> keys;
  for (const Tenant& tenant : options.tenants) {
    check_settings(tenant);
    check_key(tenant);
    if (!names.insert(tenant.name).second) refuse("two tenants are named '{}'", tenant.name);
    if (!keys.insert(tenant.key).second) refuse("tenant '{}' has the same key as another", tenant.name);
  }
  if (options.certificate.empty() != options.private_key.empty()) {
    refuse("HTTPS needs both a certificate and its key");
  }
  for (const std::string& origin : options.allowed_origins) {
    const size_t scheme_end = origin.find("://");
    if (origin != "*" &&
        (scheme_end == std::string::npos || origin.find('/', scheme_end + 3) != std::string::npos)) {
      refuse("allowed origin '{}' must look like https://app.example.com, with no path or final slash",
             origin);
    }
  }
  const Limits& limits = options.limits;
  if (limits.body_bytes == 0 || limits.upload_bytes == 0 || limits.connections < 1 ||
      limits.client_timeout.count() < 1) {
    refuse("each of the HTTP limits must be above 0");
  }
}

}  // namespace troupe::http
