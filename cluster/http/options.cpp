#include "cluster/http/options.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/common/error.h"

namespace troupe::http {
namespace {

void check_tenant(const Tenant& tenant) {
  if (tenant.name.empty()) refuse("a tenant needs a name");
  if (tenant.key.empty()) refuse("tenant '{}' has no key", tenant.name);
  if (!std::ranges::all_of(tenant.key, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    refuse("the key of tenant '{}' must be ASCII with no spaces or line ends", tenant.name);
  }
  if (!(tenant.weight >= 0.001 && tenant.weight <= 1000)) {
    refuse("the weight of tenant '{}' must be between 0.001 and 1000", tenant.name);
  }
  if (!std::isfinite(tenant.requests_per_minute) || tenant.requests_per_minute < 0) {
    refuse("requests_per_minute of tenant '{}' must be 0 (no limit) or more", tenant.name);
  }
}

}  // namespace

void check_options(const Options& options) {
  std::set<std::string_view> names;
  std::set<std::string_view> keys;
  for (const Tenant& tenant : options.tenants) {
    check_tenant(tenant);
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
