#pragma once

#include "actors/protocol/failure.h"
#include "actors/protocol/messages.h"

namespace troupe {

// The processes that run a node's devices, as its agent sees them, so that it can speak for them all.
class DeviceMembers {
 public:
  // `devices` is empty if the node's own process runs them.
  DeviceMembers(std::string node, std::vector<std::string> devices);

  void set_members(const std::vector<wire::Member>& members);
  bool all_ready() const;

  // The message for each process that has joined, with its peer.
  std::vector<std::pair<std::string, wire::Body>> to_each(const wire::ToAgent& message) const;
  // Adds a worker for each device, and the caches. A device that has not answered shows as not progressing.
  void add_status(std::vector<Result<client::NodeStatus>>& answers, client::NodeStatus& node) const;

 private:
  std::string node_;
  std::vector<std::string> devices_;
  std::vector<wire::Member> joined_;
};

}  // namespace troupe
