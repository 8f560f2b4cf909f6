#include "cluster/http/documents.h"

#include <fmt/chrono.h>

#include <charconv>
#include <ctime>
#include <map>

#include "actors/tenancy/tenant.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"

namespace troupe::http {
namespace {

std::string csv_text(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  const bool formula =
      first != std::string::npos && std::string_view("=+-@\t\r\n").find(text[first]) != std::string::npos;
  std::string cell = formula ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return formula || text.find_first_of(",;\"\t\r\n") != std::string::npos ? '"' + cell + '"' : cell;
}

}  // namespace

Json adapter_json(const client::Adapter& adapter) {
  return {{"name", adapter.name},     {"version", adapter.version}, {"fingerprint", adapter.fingerprint},
          {"source", adapter.source}, {"bytes", adapter.bytes},     {"created", adapter.created},
          {"note", adapter.note},     {"traffic", adapter.traffic}};
}

Json added_json(const client::Adapter& adapter) {
  Json document = adapter_json(adapter);
  document["warnings"] = adapter.warnings;
  return document;
}

Json history_json(const std::string& name, const client::AdapterHistory& history) {
  Json versions = Json::array();
  for (const client::Adapter& version : history.versions) versions.push_back(adapter_json(version));
  return {{"name", name}, {"current", history.current}, {"versions", std::move(versions)}};
}

Json page_json(const client::AdapterPage& page) {
  Json document = {{"next", page.next.empty() ? Json() : Json(page.next)}, {"adapters", Json::array()}};
  for (const client::Adapter& adapter : page.adapters) document["adapters"].push_back(adapter_json(adapter));
  return document;
}

Json tenants_json(const std::vector<client::Tenant>& declared, const std::vector<client::Tenant>& stored) {
  std::multimap<std::string, Json> by_name;
  for (const auto* tenants : {&declared, &stored}) {
    for (const client::Tenant& tenant : *tenants) {
      Json entry = {{"name", tenant.name}, {"stored", tenants == &stored}};
      entry.update(settings_json(tenant));
      by_name.emplace(tenant.name, std::move(entry));
    }
  }
  Json document = {{"data", Json::array()}};
  for (auto& [name, entry] : by_name) document["data"].push_back(std::move(entry));
  return document;
}

void check_against_declared(const client::Tenant& tenant, const std::vector<client::Tenant>& declared) {
  const auto hash_of = [](const client::Tenant& each) {
    return each.key.empty() ? each.key_hash : sha256_hex(each.key);
  };
  const std::string hash = hash_of(tenant);
  for (const client::Tenant& other : declared) {
    if (other.name == tenant.name)
      throw Error(ErrorKind::conflict,
                  fmt::format("tenant '{}' is in nodes.yaml; change it there", tenant.name), "name");
    if (!hash.empty() && hash_of(other) == hash)
      throw Error(ErrorKind::conflict, "that key is in use", "key");
  }
}

Json usage_json(const client::Usage& usage, bool by_hour) {
  Json document = {{"data", Json::array()}};
  for (const client::UsageRow& row : usage.rows) {
    Json entry = {{"tenant", row.tenant},
                  {"adapter", row.adapter},
                  {"requests", row.requests},
                  {"prompt_tokens", row.prompt_tokens},
                  {"cached_tokens", row.cached_tokens},
                  {"generated_tokens", row.generated_tokens}};
    if (by_hour) entry["hour"] = format_time(row.hour);
    document["data"].push_back(std::move(entry));
  }
  return document;
}

std::vector<std::string> usage_columns(bool by_hour) {
  std::vector<std::string> columns = {"tenant",        "adapter",       "requests",
                                      "prompt_tokens", "cached_tokens", "generated_tokens"};
  if (by_hour) columns.emplace_back("hour");
  return columns;
}

std::string usage_csv(const Json& usage, bool by_hour) {
  const std::vector<std::string> columns = usage_columns(by_hour);
  std::string csv = fmt::format("{}\r\n", fmt::join(columns, ","));
  for (const Json& row : usage.at("data")) {
    std::vector<std::string> cells;
    for (const std::string& column : columns) {
      const Json& value = row.at(column);
      cells.push_back(value.is_string() ? csv_text(value.get<std::string>()) : value.dump());
    }
    csv += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return csv;
}

Json audit_json(const client::AuditTrail& trail) {
  Json document = {{"data", Json::array()}};
  for (const client::AuditLine& line : trail.lines) {
    document["data"].push_back({{"id", line.id},
                                {"time", format_time(line.time)},
                                {"who", line.who},
                                {"via", line.via},
                                {"action", line.action},
                                {"subject", line.subject},
                                {"detail", line.detail}});
  }
  return document;
}

std::optional<int64_t> parse_time(const std::string& text) {
  int64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  std::string_view fraction(end, text.data() + text.size());
  if (fraction.starts_with('.')) fraction.remove_prefix(1);
  if (error == std::errc() && seconds >= 0 && fraction.find_first_not_of("0123456789") == std::string::npos)
    return seconds;

  // A fraction of a second can't change the hour.
  std::string whole = text;
  if (const size_t dot = whole.find('.'); dot != std::string::npos)
    whole.erase(dot, whole.find_first_not_of("0123456789", dot + 1) - dot);
  for (const char* form :
       {"%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M%z", "%Y-%m-%dT%T", "%Y-%m-%dT%T%z"}) {
    std::tm time{};
    const char* rest = strptime(whole.c_str(), form, &time);
    if (rest == nullptr || *rest != '\0') continue;
    const int64_t offset = time.tm_gmtoff;
    const int day = time.tm_mday;
    const int64_t as_utc = timegm(&time);
    if (time.tm_mday == day) return as_utc - offset;
  }
  return std::nullopt;
}

std::string format_time(int64_t unix_time) {
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(unix_time));
}

}  // namespace troupe::http
