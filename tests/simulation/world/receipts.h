#pragma once

#include <set>

#include "tests/simulation/world/cluster.h"

namespace troupe::simulation {

// What a cluster has acknowledged, which it must still have after any run of faults.
class Receipts {
 public:
  explicit Receipts(Cluster& cluster) : cluster_(cluster) {}

  // A change is known by its caller's `via`, which its line in the audit trail repeats.
  void acknowledged(const std::string& change) { acknowledged_.insert(change); }
  void refused(const std::string& change) { refused_.insert(change); }
  void ask_for_usage(const client::Client& client);

  // Once the cluster is at rest.
  void check(const client::Client& client, const std::vector<std::string>& names);
  // That each of them could now lead alone.
  void check_disks(const std::set<std::string>& heads) const;

 private:
  void check_versions(const client::Client& client, const std::string& name);

  Cluster& cluster_;
  std::set<std::string> acknowledged_;
  std::set<std::string> refused_;
  int64_t tokens_ = 0;  // the most that the usage has shown
};

}  // namespace troupe::simulation
