// Troupe's own routes for tenants, their usage and the audit trail.
#include "actors/tenancy/rights.h"
#include "cluster/http/documents.h"
#include "cluster/http/route.h"

namespace troupe::http {
namespace {

using client::TenantAction;

constexpr size_t kMaxPatterns = 1024;
constexpr size_t kMaxKeyBytes = 1024;
constexpr size_t kRowBytes = 200;

// Changes only what is given.
void read_settings(Fields& fields, Tenant& tenant) {
  constexpr double kAny = std::numeric_limits<double>::max();
  if (fields.find("adapters")) tenant.adapters = fields.texts("adapters", kMaxPatterns, kMaxNameBytes);
  if (fields.find("sources")) {
    tenant.sources = fields.texts("sources", kMaxPatterns, kMaxNameBytes);
  } else if (fields.json().contains("sources")) {
    tenant.sources.reset();
  }
  tenant.requests_per_minute =
      fields.number("requests_per_minute", 0, kAny).value_or(tenant.requests_per_minute);
  tenant.tokens_per_minute = fields.number("tokens_per_minute", 0, kAny).value_or(tenant.tokens_per_minute);
  tenant.weight = fields.positive("weight", kAny).value_or(tenant.weight);
  tenant.admin = fields.boolean("admin").value_or(tenant.admin);
}

std::string read_key(Fields& fields) {
  return fields.find("key") ? fields.nonempty_text("key", kMaxKeyBytes) : "";
}

void change(Call& call, TenantAction action, const Tenant& tenant) {
  if (action != TenantAction::remove) check_against_declared(tenant, call.services->keys->declared());
  call.cluster().change_tenant(action, tenant,
                               call.then<std::string>([&call, action, tenant](std::string& key) {
                                 if (action == TenantAction::update)
                                   return call.reply(tenants_json({}, {tenant}).at("data").at(0));
                                 if (action == TenantAction::remove)
                                   return call.reply({{"name", tenant.name}, {"deleted", true}});
                                 call.exchange().add_header("Cache-Control", "no-store");
                                 call.reply({{"name", tenant.name}, {"key", key}});
                               }));
}

void with_stored_tenants(Call& call, const std::function<void(const std::vector<Tenant>&)>& next) {
  call.cluster().list_tenants(
      0, call.then<client::TenantList>([next](client::TenantList& list) { next(list.tenants); }));
}

void list_tenants(Call& call, Fields& fields) {
  fields.refuse_unknown();
  with_stored_tenants(call, [&call](const std::vector<Tenant>& stored) {
    call.run_sized(stored.size() * kRowBytes,
                   [&call, stored] { call.reply(tenants_json(call.services->keys->declared(), stored)); });
  });
}

void add_tenant(Call& call, Fields& fields) {
  Tenant tenant{.name = fields.nonempty_text("name"), .key = read_key(fields)};
  read_settings(fields, tenant);
  fields.refuse_unknown();
  change(call, TenantAction::add, tenant);
}

void update_tenant(Call& call, Fields& fields) {
  Tenant trial;
  read_settings(fields, trial);
  fields.refuse_unknown();
  with_stored_tenants(call, [&call, body = fields.json()](const std::vector<Tenant>& stored) {
    const std::string& name = call.path.at("name");
    const auto found = std::ranges::find(stored, name, &Tenant::name);
    Tenant tenant = found == stored.end() ? Tenant{name} : *found;
    Fields changes(body);
    read_settings(changes, tenant);
    change(call, TenantAction::update, tenant);
  });
}

void rekey_tenant(Call& call, Fields& fields) {
  const Tenant tenant{call.path.at("name"), read_key(fields)};
  fields.refuse_unknown();
  change(call, TenantAction::rekey, tenant);
}

void remove_tenant(Call& call, Fields& fields) {
  fields.refuse_unknown();
  // Removing the last key would open the cluster to all.
  if (call.path.at("name") == call.tenant->name && call.services->keys->declared().empty())
    throw Problem(409, "a tenant can't remove itself; use another admin's key, or `cluster tenant remove`",
                  "name");
  with_stored_tenants(call, [&call](const std::vector<Tenant>& stored) {
    const Tenant tenant{call.path.at("name")};
    if (std::ranges::count(stored, tenant.name, &Tenant::name) == 0)
      check_against_declared(tenant, call.services->keys->declared());
    change(call, TenantAction::remove, tenant);
  });
}

std::optional<int64_t> read_time(Fields& fields, std::string_view name) {
  const std::string text = fields.text(name, 64).value_or("");
  if (text.empty()) return std::nullopt;
  // A query's plus sign, as in an offset, arrives as a space.
  std::string spelled = text;
  std::ranges::replace(spelled, ' ', '+');
  const std::optional<int64_t> time = parse_time(spelled);
  if (!time) fields.refuse(name, "must be Unix seconds, or look like 2030-01-31 or 2030-01-31T12:00:00Z");
  return time;
}

void show_usage(Call& call, Fields& fields) {
  client::UsageQuery query{.tenant = fields.text("tenant", kMaxNameBytes).value_or(""),
                           .adapter = fields.text("adapter", kMaxNameBytes).value_or(""),
                           .since = read_time(fields, "since").value_or(0),
                           .by_hour = fields.one_of("by", {"hour"}).has_value()};
  if (const auto until = read_time(fields, "until")) query.until = std::max<int64_t>(*until, 1);
  const bool accepts_csv = call.exchange().head().header("accept").starts_with("text/csv");
  const bool csv = fields.one_of("format", {"json", "csv"}).value_or(accepts_csv ? "csv" : "json") == "csv";
  fields.refuse_unknown();
  if (!oversees_all(*call.tenant)) {
    if (!query.tenant.empty() && query.tenant != call.tenant->name)
      throw Problem(403, "only an admin with no limit on its adapters sees another tenant's usage", "tenant");
    query.tenant = call.tenant->name;
  }
  call.cluster().usage(query,
                       call.then<client::Usage>([&call, csv, by_hour = query.by_hour](client::Usage& usage) {
                         const size_t bytes = usage.rows.size() * kRowBytes;
                         call.hold(4 * bytes);
                         call.run_sized(bytes, [&call, csv, by_hour, usage = std::move(usage)] {
                           const Json document = usage_json(usage, by_hour);
                           csv ? call.reply_text("text/csv; charset=utf-8", usage_csv(document, by_hour))
                               : call.reply(document);
                         });
                       }));
}

void show_audit_trail(Call& call, Fields& fields) {
  const client::AuditQuery query{fields.text("subject", kMaxNameBytes).value_or(""),
                                 fields.integer("before", 1).value_or(0),
                                 fields.integer("limit", 1, 1000).value_or(100)};
  fields.refuse_unknown();
  const bool limited = !oversees_all(*call.tenant);
  if (limited && query.subject.empty())
    throw Problem(403, "this API key must name one of its adapters as the subject", "subject");
  if (limited) call.require_name(query.subject, "subject");
  call.cluster().audit_trail(
      query, call.then<client::AuditTrail>([&call, limited](client::AuditTrail& trail) {
        // A tenant may have the name of an adapter.
        if (limited)
          std::erase_if(trail.lines, [](const auto& line) { return line.action.ends_with("_tenant"); });
        call.reply(audit_json(trail));
      }));
}

void show_caller(Call& call, Fields& fields) {
  fields.refuse_unknown();
  Json caller = tenants_json({*call.tenant}, {}).at("data").at(0);
  caller.erase("stored");
  call.reply(caller);
}

}  // namespace

std::vector<Route> tenant_routes() {
  return {{"GET", "/v1/tenant", Access::read, show_caller, openai_error},
          {"GET", "/v1/tenants", Access::owner, list_tenants, openai_error},
          {"POST", "/v1/tenants", Access::owner, add_tenant, openai_error},
          {"POST", "/v1/tenants/{name}/key", Access::owner, rekey_tenant, openai_error},
          {"POST", "/v1/tenants/{name}", Access::owner, update_tenant, openai_error},
          {"DELETE", "/v1/tenants/{name}", Access::owner, remove_tenant, openai_error},
          {"GET", "/v1/usage", Access::read, show_usage, openai_error},
          {"GET", "/v1/audit", Access::admin, show_audit_trail, openai_error}};
}

}  // namespace troupe::http
