#include "cluster/config/groups.h"

#include "runtime/common/error.h"

namespace troupe {

std::map<std::string, std::vector<GroupSeat>> form_groups(const std::vector<NodeConfig>& nodes, int size) {
  std::map<std::string, std::vector<GroupSeat>> seats;
  std::vector<std::string> group;  // the node of each device so far
  std::string name;
  int first_slot = 0;
  int devices = 0;
  for (const NodeConfig& node : nodes) {
    if (node.standby && (!group.empty() || node.devices.size() % size)) {
      refuse("node {} is on standby, so its devices must form whole groups of {} by themselves", node.name,
             size);
    }
    for (int slot = 0; slot < std::ssize(node.devices); ++slot, ++devices) {
      if (group.empty()) name = node.name, first_slot = slot;
      if (!group.empty() && slot == 0) name += "+" + node.name;
      group.push_back(node.name);
      if (std::ssize(group) < size) continue;
      for (int index = 0; index < size; ++index) {
        seats[group[index]].push_back({index, fmt::format("{}:{}", name, first_slot), group[0] != node.name});
      }
      group.clear();
    }
  }
  if (!group.empty()) {
    refuse("tensor parallelism over {0} devices needs a multiple of {0}, and the nodes have {1}", size,
           devices);
  }
  return seats;
}

std::vector<std::string> devices_for_auto(std::vector<std::string> detected, int group_size) {
  if (detected.at(0) == "cpu") detected.assign(group_size, "cpu");
  if (std::ssize(detected) > group_size) detected.resize(detected.size() / group_size * group_size);
  return detected;
}

}  // namespace troupe
