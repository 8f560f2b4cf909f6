// What the routes and the commands both show, as JSON and CSV.
#pragma once

#include "runtime/common/json.h"
#include "troupe/client.h"

namespace troupe::http {

Json adapter_json(const client::Adapter& adapter);
// With its warnings.
Json added_json(const client::Adapter& adapter);
Json history_json(const std::string& name, const client::AdapterHistory& history);
Json page_json(const client::AdapterPage& page);

// `declared` are those of nodes.yaml. By name, and with no key or hash.
Json tenants_json(const std::vector<client::Tenant>& declared, const std::vector<client::Tenant>& stored);
// A stored tenant may have neither the name nor the key of one in nodes.yaml. Throws an Error.
void check_against_declared(const client::Tenant& tenant, const std::vector<client::Tenant>& declared);

Json usage_json(const client::Usage& usage, bool by_hour);
std::vector<std::string> usage_columns(bool by_hour);
// Of that JSON. A name that a spreadsheet would take for a formula gets an apostrophe in front.
std::string usage_csv(const Json& usage, bool by_hour);
Json audit_json(const client::AuditTrail& trail);

// Unix seconds, a date or RFC 3339's date and time, in UTC unless it has an offset. Absent if it is none of
// them.
std::optional<int64_t> parse_time(const std::string& text);
std::string format_time(int64_t unix_time);

}  // namespace troupe::http
