#include "cluster/http/gate.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cluster/http/encodings.h"
#include "cluster/http/problem.h"

namespace troupe::http {
namespace {

// Anyone can point a domain of theirs at 127.0.0.1. Nobody can do that with these.
bool is_fixed_host(std::string_view host) {
  if (host.starts_with('[')) return true;
  host = host.substr(0, host.find(':'));
  return host == "localhost" || host.find_first_not_of("0123456789.") == std::string_view::npos;
}

// Browsers name the page's origin in every request that could change something.
bool from_foreign_page(const RequestHead& head) {
  const std::string_view origin = head.header("origin");
  if (origin.empty()) return false;
  const std::string_view host = head.header("host");
  return !origin.ends_with(fmt::format("://{}", host)) || (head.from_loopback && !is_fixed_host(host));
}

bool through_proxy(const RequestHead& head) {
  return head.headers.contains("forwarded") || head.headers.contains("x-forwarded-for") ||
         head.headers.contains("x-real-ip");
}

}  // namespace

bool may_use(const Tenant& tenant, std::string_view adapter) {
  // As a folder, "acme-x/../other" is another tenant's adapter, though it matches "acme-*".
  const bool climbs = fmt::format("/{}/", adapter).find("/../") != std::string::npos;
  return std::ranges::any_of(tenant.adapters, [&](const std::string& pattern) {
    return pattern == "*" || pattern == adapter || (!climbs && match_wildcards(pattern, adapter));
  });
}

Gate::Gate(const Options& options) : allowed_origins_(options.allowed_origins) {
  for (const Tenant& tenant : options.tenants) tenants_.emplace(sha256(tenant.key), tenant);
}

const Tenant& Gate::admit(const RequestHead& head, Access access) const {
  if (access == Access::open) return anybody_;
  if (tenants_.empty()) {
    check_keyless(head, access);
    return anybody_;
  }
  const Tenant& tenant = holder_of_key(head);
  if (access == Access::admin && !tenant.admin) throw Problem(403, "changing adapters needs an admin key");
  return tenant;
}

std::optional<int> Gate::charge(const Tenant& tenant, Clock::time_point now) {
  if (tenant.requests_per_minute == 0) return std::nullopt;
  const double capacity = std::max(1.0, tenant.requests_per_minute);
  const double per_second = tenant.requests_per_minute / 60;
  const std::lock_guard lock(mutex_);
  Bucket& bucket = buckets_.try_emplace(&tenant, Bucket{capacity, now}).first->second;
  const double seconds = std::chrono::duration<double>(now - bucket.filled).count();
  bucket = {std::min(capacity, bucket.requests + seconds * per_second), now};
  if (bucket.requests < 1)
    return static_cast<int>(std::min(std::ceil((1 - bucket.requests) / per_second), 1e9));
  bucket.requests -= 1;
  return std::nullopt;
}

bool Gate::shares_with(std::string_view origin) const {
  return !origin.empty() && std::ranges::any_of(allowed_origins_, [&](const std::string& allowed) {
    return allowed == "*" || equal_ignoring_case(allowed, origin);
  });
}

const Tenant& Gate::holder_of_key(const RequestHead& head) const {
  constexpr std::string_view kScheme = "bearer ";
  std::string_view key = head.header("authorization");
  if (!equal_ignoring_case(key.substr(0, kScheme.size()), kScheme)) {
    throw Problem(401, "this server needs an API key, sent as the header `Authorization: Bearer KEY`");
  }
  key.remove_prefix(std::min(key.find_first_not_of(' ', kScheme.size()), key.size()));
  const auto found = tenants_.find(sha256(key));
  if (found == tenants_.end()) throw Problem(401, "the API key is not valid");
  return found->second;
}

void Gate::check_keyless(const RequestHead& head, Access access) const {
  const bool foreign = from_foreign_page(head);
  if (access == Access::admin && foreign) {
    throw Problem(403, "a web page from another origin needs an admin key to change adapters");
  }
  if (access == Access::admin && (!head.from_loopback || through_proxy(head))) {
    throw Problem(403, "with no API key set, only callers on the server's own machine may change adapters");
  }
  if (foreign && !shares_with(head.header("origin"))) {
    throw Problem(403, fmt::format("pages from {} may not call this server; list it in allowed_origins",
                                   excerpt(head.header("origin"))));
  }
}

}  // namespace troupe::http
