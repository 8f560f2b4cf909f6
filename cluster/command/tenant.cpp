#include "actors/tenancy/tenant.h"

#include "cluster/command/target.h"
#include "cluster/http/documents.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using client::TenantAction;

struct TenantArguments {
  Target target;
  std::string name;
  Json settings = Json::object();  // those that were given
  bool open = false;
  bool json = false;

  std::string route() const { return "tenants/" + Remote::escape(name); }
};

// Through the client library. Returns the new key, if the action makes one.
std::string change_tenant(const TenantArguments& arguments, TenantAction action) {
  const client::Client& client = arguments.target.client();
  const std::vector<client::Tenant> stored = client.list_tenants().tenants;
  const auto found = std::ranges::find(stored, arguments.name, &client::Tenant::name);
  const bool known = found != stored.end();

  Json settings = settings_json(known && action != TenantAction::add ? *found : client::Tenant{});
  settings.update(arguments.settings);
  client::Tenant tenant = tenant_with_settings(settings);
  tenant.name = arguments.name;
  if (known) tenant.revision = found->revision;
  const std::vector<client::Tenant> declared = arguments.target.declared_tenants();
  if (!known) http::check_against_declared(tenant, declared);
  if (action == TenantAction::remove && known && stored.size() + declared.size() == 1 && !arguments.open)
    refuse("'{}' is the last tenant, and without one the cluster needs no key; give --open if that is meant",
           tenant.name);
  return client.change_tenant(action, tenant);
}

// Alone on stdout, for a script to keep.
void print_key(const std::string& key) { fmt::print("{}\n", key); }

void run_tenant_add(const TenantArguments& arguments) {
  if (!arguments.target.is_url()) return print_key(change_tenant(arguments, TenantAction::add));
  Json body = arguments.settings;
  body["name"] = arguments.name;
  print_key(arguments.target.remote().post("tenants", body).at("key"));
}

void run_tenant_rekey(const TenantArguments& arguments) {
  if (!arguments.target.is_url()) return print_key(change_tenant(arguments, TenantAction::rekey));
  print_key(arguments.target.remote().post(arguments.route() + "/key", Json::object()).at("key"));
}

void run_tenant_update(const TenantArguments& arguments) {
  if (arguments.target.is_url()) {
    arguments.target.remote().post(arguments.route(), arguments.settings);
  } else {
    change_tenant(arguments, TenantAction::update);
  }
  fmt::print("updated {}\n", arguments.name);
}

void run_tenant_remove(const TenantArguments& arguments) {
  if (arguments.target.is_url()) {
    arguments.target.remote().remove(arguments.route());
  } else {
    change_tenant(arguments, TenantAction::remove);
  }
  fmt::print("removed {}\n", arguments.name);
}

void run_tenant_list(const TenantArguments& arguments) {
  const Target& target = arguments.target;
  const Json list =
      target.is_url() ? target.remote().get("tenants")
                      : http::tenants_json(target.declared_tenants(), target.client().list_tenants().tenants);
  if (arguments.json) return print_json(list.at("data"));
  print_columns(list.at("data"), {"name", "stored", "admin", "weight", "requests_per_minute",
                                  "tokens_per_minute", "adapters", "sources"});
}

void take_tenant_settings(const Command& command, Json& settings) {
  using Text = const std::string&;
  const auto number = [&settings](const char* key, double min, double max) {
    return [&settings, key, min, max](Text text) { settings[key] = parse_number(text, min, max); };
  };
  const auto take_sources = [&settings](Text text) {
    settings["sources"] = Json::array();
    for (Text source : split_list(text))
      settings["sources"].push_back(is_relative_source(source) ? absolute_from({}, source).string() : source);
  };
  command.option("--adapters", "The names that it may use, such as 'acme-*,shared'; default: all",
                 [&settings](Text text) { settings["adapters"] = split_list(text); });
  command.option("--sources", "The folders, hub ids and buckets that it may import", take_sources);
  command.option("--weight", "Its share of what is contended; default: 1", number("weight", 0.001, 1000));
  command.option("--requests-per-minute", "On each front; 0: no limit",
                 number("requests_per_minute", 0, 1e9));
  command.option("--tokens-per-minute", "Likewise", number("tokens_per_minute", 0, 1e12));
  command.flag("--admin", "It may change adapters", [&settings] { settings["admin"] = true; });
  command.flag("--no-admin", "It may not", [&settings] { settings["admin"] = false; });
}

}  // namespace

void add_tenant_commands(const Command& program) {
  const Command group = program.subcommand("tenant", "Add, change and remove the holders of API keys");
  const auto add = [&](const std::string& name, const std::string& description, auto action) {
    const Command command = group.subcommand(name, description);
    TenantArguments& arguments = command.runs(action);
    take_target(command, arguments.target);
    if (action == run_tenant_list) {
      command.flag("--json", "As JSON", arguments.json);
    } else {
      command.option("name", "The tenant's name", arguments.name).required();
    }
    if (action == run_tenant_remove)
      command.flag("--open", "Even the last one, after which no key is needed", arguments.open);
    if (action == run_tenant_add || action == run_tenant_update)
      take_tenant_settings(command, arguments.settings);
  };
  add("add", "Store a tenant, and print its key, which can't be shown again", run_tenant_add);
  add("list", "List the stored tenants and those of nodes.yaml", run_tenant_list);
  add("update", "Change the settings that are given", run_tenant_update);
  add("rekey", "Print a new key, and end the old one", run_tenant_rekey);
  add("remove", "Forget a stored tenant; its usage stays", run_tenant_remove);
}

}  // namespace troupe
