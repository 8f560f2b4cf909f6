#include "cluster/http/key_ring.h"

#include <algorithm>

#include "runtime/common/sha256.h"

namespace troupe::http {

void KeyRing::declare(const std::vector<Tenant>& tenants) {
  Holders holders;
  for (Tenant tenant : tenants) {
    const std::string hash = tenant.key_hash = sha256_hex(std::exchange(tenant.key, {}));
    holders[hash] = std::make_shared<const Tenant>(std::move(tenant));
  }
  const std::lock_guard lock(mutex_);
  declared_ = std::move(holders);
}

std::vector<Tenant> KeyRing::declared() const {
  const std::lock_guard lock(mutex_);
  std::vector<Tenant> tenants;
  for (const auto& [hash, tenant] : declared_) tenants.push_back(*tenant);
  return tenants;
}

KeyRing::Match KeyRing::find(std::optional<std::string_view> key, Clock::time_point now) const {
  const std::string hash = key ? sha256_hex(*key) : "";
  const std::lock_guard lock(mutex_);
  if (const auto found = declared_.find(hash); found != declared_.end()) return {found->second};
  if (!key && !declared_.empty()) return {};

  const auto found = stored_.find(hash);
  Match match{found == stored_.end() ? nullptr : found->second, declared_.empty() && stored_.empty()};
  if (revision_ == 0) {
    match.copy = Match::Copy::missing;
  } else if (now > good_until_ || (key && !match.tenant && !match.keyless && !head_away_)) {
    match.copy = Match::Copy::stale;
  }
  return match;
}

uint64_t KeyRing::revision() const {
  const std::lock_guard lock(mutex_);
  return revision_;
}

void KeyRing::renew(const client::TenantList& list, Clock::time_point asked) {
  Holders holders;
  for (const Tenant& tenant : list.tenants) holders[tenant.key_hash] = std::make_shared<const Tenant>(tenant);
  const std::lock_guard lock(mutex_);
  if (std::exchange(revision_, list.revision) != list.revision) stored_.swap(holders);
  head_away_ = false;
  good_until_ = asked + client::kTenantLease;
}

void KeyRing::note_failure(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  head_away_ = true;
  good_until_ = now + client::kTenantLeaseWithoutHead;
}

}  // namespace troupe::http
