#pragma once

// `cluster run`: one node of nodes.yaml in this process, with no supervisor, as in a container.

#include <filesystem>
#include <optional>
#include <string>

#include "cluster/config/values.h"

namespace troupe {

struct ForegroundOptions {
  std::filesystem::path file;
  std::string node;                   // its entry in the file
  std::string name;                   // of a replica of that entry; empty: it is that node itself
  std::string host;                   // empty: the entry's
  std::filesystem::path keys_folder;  // empty: it makes keys in the state folder
  std::optional<Address> probes;
};

// Returns once the node has been told to stop and has done so.
void run_in_foreground(const ForegroundOptions& options);

}  // namespace troupe
