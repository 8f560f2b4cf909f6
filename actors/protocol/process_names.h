#pragma once

// A node may run each of its devices in a process of its own. Such a process is a member of the cluster like
// a node, under a name that no node can have. Users see only the node.

#include <string>
#include <string_view>

namespace troupe {

inline std::string device_process_name(const std::string& node, int slot) {
  return node + "/" + std::to_string(slot);
}

inline std::string_view node_of(std::string_view member) { return member.substr(0, member.find('/')); }

inline bool is_device_process(std::string_view member) { return node_of(member) != member; }

}  // namespace troupe
