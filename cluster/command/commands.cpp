#include "cluster/command/commands.h"

#include <algorithm>

#include "cluster/config/config.h"
#include "cluster/host/state_dir.h"
#include "runtime/common/error.h"

namespace troupe {

void take_cluster(const Command& command, std::string& file) {
  command.option("nodes.yaml", "The cluster's file, or its state folder", file).required();
}

client::Client connect_to_cluster(const std::string& file) {
  const StateDir state(read_state_dir(file));
  if (!std::filesystem::exists(state.client_record())) {
    fail(ErrorKind::unavailable, "the cluster is not running; start it with `cluster up {}`", file);
  }
  return client::Client(state.root());
}

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

}  // namespace troupe
