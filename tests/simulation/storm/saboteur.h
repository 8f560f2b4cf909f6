#pragma once

#include "tests/simulation/storm/workload.h"

namespace troupe::simulation {

// Causes a storm's faults, and mends each in its time.
class Saboteur {
 public:
  // It takes over the cluster's hooks for faults, and restarts the nodes that stop.
  Saboteur(Stage& stage, Excuses& excuses, Workload& work);

  // One fault, soon after some requests have begun.
  void load_and_strike();
  bool disks_fail() const { return world_.now() < disk_fails_until_; }

 private:
  void strike();
  void strike_heads();
  void work_beside_fault(const std::string& host, Duration time);
  void kill(const std::string& host);
  void restart_later(const std::string& host);
  void lose_disk(const std::string& head);
  void freeze(const std::string& host, Duration time);
  void cut(const std::string& one, const std::string& other, Duration time);
  void reset(const std::string& one, const std::string& other);

  Stage& stage_;
  Cluster& cluster_ = stage_.cluster;
  World& world_ = stage_.world;
  Excuses& excuses_;
  Workload& work_;
  Instant transfers_fail_until_;
  Instant disk_fails_until_;
};

}  // namespace troupe::simulation
