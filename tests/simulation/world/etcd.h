#pragma once

// An etcd whose calls take no time, but may fail, lose their answer or take effect late.

#include "runtime/etcd/etcd.h"
#include "tests/simulation/world/cables.h"

namespace troupe::simulation {

class SimulatedEtcd {
 public:
  static constexpr char kHost[] = "etcd";  // for Cables::cut

  SimulatedEtcd(World& world, const Cables& cables) : world_(world), cables_(cables) {}

  std::shared_ptr<etcd::Client> client_of(const ProcessRef& process);

  // As the real one does after an election of its own, it may then give each lease its whole life again.
  void go_away(Duration time, bool extends_leases);
  void falter(Duration time);
  std::map<std::string, etcd::Entry> entries;

 private:
  class Link;

  void end_old_leases();
  bool apply(const etcd::Change& change);

  World& world_;
  const Cables& cables_;
  std::map<int64_t, std::pair<Instant, Duration>> leases_;  // each one's end and life
  int64_t last_lease_ = 0;
  Instant away_until_;
  Instant falters_until_;
};

}  // namespace troupe::simulation
