#pragma once

#include <set>

#include "tests/simulation/storm/name_ledger.h"
#include "tests/simulation/storm/storm.h"
#include "tests/simulation/world/receipts.h"

namespace troupe::simulation {

// What the parts of a storm share: a cluster of the seed's choosing, its clients and its adapters' names.
struct Stage {
  explicit Stage(uint64_t seed) : cluster(seed), elects(seed % 4 != 1) {}

  // Chooses the nodes and the names, and starts nothing.
  void plan();

  const std::string& any_name() { return world.pick(ledgers).first; }
  const std::string& any_host() { return world.pick(cluster.hosts).first; }
  const std::string& any_front() { return world.pick(clients).first; }
  // Mostly the leader.
  std::string any_head();

  Cluster cluster;
  World& world = cluster.world;
  const bool elects;  // it has etcd and several heads
  std::set<std::string> heads = {"head"};
  std::map<std::string, client::Client> clients;  // by front
  std::map<std::string, NameLedger> ledgers;      // by name
  Receipts receipts{cluster};
  StormReport report;
};

}  // namespace troupe::simulation
