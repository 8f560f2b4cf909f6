#include "cluster/host/state_dir.h"

#include <algorithm>

namespace troupe {

std::vector<std::string> StateDir::installed_nodes() const {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(root_ / "nodes", ignored)) {
    const std::string name = entry.path().filename();
    if (std::filesystem::exists(spec(name), ignored)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> StateDir::wanted_nodes() const {
  std::vector<std::string> names = installed_nodes();
  std::erase_if(names, [this](const std::string& name) { return !std::filesystem::exists(wanted(name)); });
  return names;
}

}  // namespace troupe
