#pragma once

#include <string>
#include <unordered_map>

namespace troupe {

// Bounds the requests that wait for their first token, without letting one tenant's flood lock out another.
class WaitingLimit {
 public:
  static constexpr int kLimit = 4096;
  static constexpr int kTenantReserve = 256;  // a tenant with fewer is admitted beyond the limit
  static constexpr int kCeiling = 4 * kLimit;

  // Throws Error(overloaded).
  void admit(const std::string& tenant, int count);
  void release(const std::string& tenant, int count);
  int total() const { return total_; }

 private:
  int total_ = 0;
  std::unordered_map<std::string, int> by_tenant_;
};

}  // namespace troupe
