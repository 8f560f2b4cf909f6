#include "cluster/http/gate.h"

#include <fmt/core.h>

#include <algorithm>

#include "actors/tenancy/rights.h"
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

void check_keyless(const RequestHead& head, Access access, const Options& options) {
  const bool foreign = from_foreign_page(head);
  if (access >= Access::admin && foreign) {
    throw Problem(403, "a web page from another origin needs an admin key to change adapters or tenants");
  }
  if (access >= Access::admin && (!head.from_loopback || through_proxy(head))) {
    throw Problem(
        403, "with no API key set, only callers on the server's own machine may change adapters and tenants");
  }
  if (access == Access::steer && (foreign || !head.from_loopback || through_proxy(head))) {
    throw Problem(403,
                  "with no API key set, only programs on the server's own machine may pause, abort or reset");
  }
  if (foreign && !shares_with(options, head.header("origin"))) {
    throw Problem(403, fmt::format("pages from {} may not call this server; list it in allowed_origins",
                                   excerpt(head.header("origin"))));
  }
}

}  // namespace

bool through_proxy(const RequestHead& head) {
  return head.headers.contains("forwarded") || head.headers.contains("x-forwarded-for") ||
         head.headers.contains("x-real-ip");
}

std::optional<std::string_view> key_of(const RequestHead& head) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = head.header("authorization");
  if (!equal_ignoring_case(header.substr(0, kScheme.size()), kScheme))
    return head.headers.contains("x-api-key") ? std::optional(head.header("x-api-key")) : std::nullopt;
  return header.substr(std::min(header.find_first_not_of(' ', kScheme.size()), header.size()));
}

TenantPointer admit(const RequestHead& head, Access access, const KeyRing::Match& match,
                    const Options& options) {
  static const TenantPointer anybody = std::make_shared<const Tenant>(Tenant{.admin = true});
  if (access == Access::open || head.trusted) return anybody;
  if (match.copy == KeyRing::Match::Copy::missing)
    throw Problem(503, "the head, which knows the stored API keys, is away");
  if (match.keyless) {
    check_keyless(head, access, options);
    return anybody;
  }
  if (!key_of(head))
    throw Problem(
        401,
        "this server needs an API key, sent as the header `Authorization: Bearer KEY` or `x-api-key: KEY`");
  if (!match.tenant) throw Problem(401, "the API key is not valid");
  if (access == Access::admin && !match.tenant->admin)
    throw Problem(403, "changing adapters needs an admin key");
  if (access == Access::owner && !oversees_all(*match.tenant))
    throw Problem(403, "managing tenants needs an admin key with no limit on its adapters");
  return match.tenant;
}

bool shares_with(const Options& options, std::string_view origin) {
  return !origin.empty() && std::ranges::any_of(options.allowed_origins, [&](const std::string& allowed) {
    return allowed == "*" || equal_ignoring_case(allowed, origin);
  });
}

bool oversees_all(const Tenant& tenant) { return tenant.admin && may_use_all(tenant); }

}  // namespace troupe::http
