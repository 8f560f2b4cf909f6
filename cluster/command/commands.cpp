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
  return client::Client(state.root()).on_behalf_of({.via = "command"});
}

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

std::string cell(const Json& value) {
  std::vector<std::string> parts;
  for (const Json& part : value) parts.push_back(part.is_string() ? part.get<std::string>() : part.dump());
  std::string text = fmt::to_string(fmt::join(parts, ","));
  std::ranges::replace_if(
      text, [](unsigned char letter) { return std::iscntrl(letter); }, ' ');
  return text.empty() ? "-" : text;
}

void print_columns(const Json& list, const std::vector<std::string>& keys) {
  std::vector<std::vector<std::string>> rows = {keys};
  for (std::string& heading : rows[0]) std::ranges::transform(heading, heading.begin(), ::toupper);
  for (const Json& entry : list) {
    rows.emplace_back();
    for (const std::string& key : keys) rows.back().push_back(cell(entry.at(key)));
  }
  print_table(rows);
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
