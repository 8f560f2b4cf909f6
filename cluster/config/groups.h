#pragma once

// Tensor parallelism: which devices hold one model together.

#include <map>
#include <string>
#include <vector>

#include "cluster/config/config.h"

namespace troupe {

// One device's part in its group.
struct GroupSeat {
  int index = 0;      // 0 leads
  std::string group;  // such as "a+b:0": its nodes, and the first one's slot
  bool spans_nodes = false;
};

// Groups of `size` in the order of `nodes`, none of which has `auto`. Returns each node's seats, by slot.
std::map<std::string, std::vector<GroupSeat>> form_groups(const std::vector<NodeConfig>& nodes, int size);

// What `auto` means on a machine that has `detected`: a whole group on the CPU, and no GPU that would be left
// over. A machine with fewer GPUs than a group shares one with others.
std::vector<std::string> devices_for_auto(std::vector<std::string> detected, int group_size);

}  // namespace troupe
