#pragma once

#include "actors/node/node.h"
#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// Carries out the head's decisions to grow and shrink: with the file's standby nodes first, and then with
// machines that the user's commands rent and give back.
class Autoscaler {
 public:
  Autoscaler(StateDir state, const NodeSpec& head);

  // This object must outlive them.
  Autoscaling hooks();
  // Gives back every rented machine.
  void release_all() const;

 private:
  std::vector<Member> standby_nodes() const;
  bool start_standby(const Member& member) const;
  bool rent() const;
  void stop(const std::string& name) const;
  bool run(std::vector<std::string> command, const std::string& name, const std::string& token) const;

  StateDir state_;
  AutoscaleConfig config_;
  Address join_address_;
};

}  // namespace troupe
