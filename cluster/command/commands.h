#pragma once

#include <string>
#include <vector>

#include "cluster/arguments/command.h"
#include "cluster/config/values.h"
#include "runtime/common/json.h"
#include "troupe/client.h"

namespace troupe {

// Each adds its commands to the program.
void add_cluster_commands(const Command& program);
void add_serve_command(const Command& program);
void add_plan_command(const Command& program);
void add_status_command(const Command& program);
void add_generate_command(const Command& program);
void add_batch_command(const Command& program);
void add_adapter_commands(const Command& program);
void add_tenant_commands(const Command& program);
void add_usage_commands(const Command& program);
void add_cache_commands(const Command& program);
void add_bench_command(const Command& program);
void add_doctor_command(const Command& program);

// The argument that names a cluster.
void take_cluster(const Command& command, std::string& file);
client::Client connect_to_cluster(const std::string& file);

template <class Number>
Command::Take number_into(Number& field, double min, double max) {
  return [&field, min, max](const std::string& text) {
    if constexpr (std::is_integral_v<Number>) {
      field = static_cast<Number>(parse_integer(text, static_cast<int64_t>(min), static_cast<int64_t>(max)));
    } else {
      field = static_cast<Number>(parse_number(text, min, max));
    }
  };
}

void print_json(const Json& json);
// A value as one line of a table, with no control character. An empty one shows as a dash.
std::string cell(const Json& value);
// The given keys of each object in `list`, under headings in capitals.
void print_columns(const Json& list, const std::vector<std::string>& keys);
// In columns as wide as their cells.
void print_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace troupe
