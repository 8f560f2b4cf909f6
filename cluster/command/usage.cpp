// The commands `usage` and `audit`.

#include "cluster/command/target.h"
#include "cluster/http/documents.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

struct UsageArguments {
  Target target;
  client::UsageQuery usage;
  client::AuditQuery audit;
  bool json = false;
  bool csv = false;
};

void run_usage(const UsageArguments& arguments) {
  if (arguments.json && arguments.csv) throw UsageError("give --json or --csv, not both");
  const Target& target = arguments.target;
  const client::UsageQuery& query = arguments.usage;
  const Json usage = target.is_url()
                         ? target.remote().get("usage", {{"tenant", query.tenant},
                                                         {"adapter", query.adapter},
                                                         {"since", query.since},
                                                         {"until", query.until ? Json(query.until) : Json()},
                                                         {"by", query.by_hour ? Json("hour") : Json()}})
                         : http::usage_json(target.client().usage(query), query.by_hour);
  if (arguments.json) return print_json(usage.at("data"));
  if (arguments.csv) return fmt::print("{}", http::usage_csv(usage, query.by_hour));
  print_columns(usage.at("data"), http::usage_columns(query.by_hour));
}

void run_audit(const UsageArguments& arguments) {
  const Target& target = arguments.target;
  const client::AuditQuery& query = arguments.audit;
  const Json trail =
      target.is_url() ? target.remote().get("audit", {{"subject", query.subject},
                                                      {"before", query.before ? Json(query.before) : Json()},
                                                      {"limit", query.limit}})
                      : http::audit_json(target.client().audit_trail(query));
  if (arguments.json) return print_json(trail.at("data"));
  print_columns(trail.at("data"), {"id", "time", "who", "via", "action", "subject", "detail"});
}

Command::Take time_into(int64_t& field) {
  return [&field](const std::string& text) {
    const std::optional<int64_t> time = http::parse_time(text);
    if (!time) refuse("give Unix seconds, or a time like 2030-01-31 or 2030-01-31T12:00:00Z");
    field = std::max<int64_t>(*time, 1);
  };
}

}  // namespace

void add_usage_commands(const Command& program) {
  {
    const Command command = program.subcommand("usage", "Show requests and tokens by tenant and adapter");
    auto& arguments = command.runs(run_usage);
    take_target(command, arguments.target);
    command.option("--tenant", "Only this one's", arguments.usage.tenant);
    command.option("--adapter", "Likewise", arguments.usage.adapter);
    command.option("--since", "A time in UTC, such as 2030-01-01; hours count whole",
                   time_into(arguments.usage.since));
    command.option("--until", "Up to, and without, this time", time_into(arguments.usage.until));
    command.flag("--by-hour", "A row for each hour", arguments.usage.by_hour);
    command.flag("--csv", "As CSV", arguments.csv);
    command.flag("--json", "As JSON", arguments.json);
  }
  const Command command = program.subcommand("audit", "Show who changed adapters and tenants, newest first");
  auto& arguments = command.runs(run_audit);
  take_target(command, arguments.target);
  command.option("subject", "Only of this adapter or tenant", arguments.audit.subject);
  command.option("--limit", "Default: 100", number_into(arguments.audit.limit, 1, 1000));
  command.option("--before", "Only lines with a lower id", number_into(arguments.audit.before, 1, 1e18));
  command.flag("--json", "As JSON", arguments.json);
}

}  // namespace troupe
