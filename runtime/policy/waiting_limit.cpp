#include "runtime/policy/waiting_limit.h"

#include "runtime/common/error.h"

namespace troupe {

void WaitingLimit::admit(const std::string& tenant, int count) {
  const auto own = by_tenant_.find(tenant);
  const bool within_reserve = own == by_tenant_.end() || own->second < kTenantReserve;
  if (total_ >= (within_reserve ? kCeiling : kLimit)) {
    fail(ErrorKind::overloaded, "{} requests are already waiting; try again later", total_);
  }
  total_ += count;
  by_tenant_[tenant] += count;
}

void WaitingLimit::release(const std::string& tenant, int count) {
  total_ -= count;
  if ((by_tenant_[tenant] -= count) == 0) by_tenant_.erase(tenant);
}

}  // namespace troupe
