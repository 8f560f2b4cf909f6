#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include "cluster/command/commands.h"
#include "cluster/config/config.h"
#include "runtime/adapter/check.h"
#include "runtime/common/json.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/source/source.h"
#include "runtime/text/model_text.h"

namespace troupe {
namespace {

struct AdapterArguments {
  std::string file;
  std::string name;
  std::string source;
  std::string model;
  client::Blend blend;
  int version = 0;
  bool replace = false;
  bool json = false;
};

void print_version(const client::Adapter& adapter) {
  fmt::print("{} is at version {} ({})\n", adapter.name, adapter.version, adapter.fingerprint.substr(0, 12));
}

void register_adapter(const AdapterArguments& arguments, client::NewAdapter adapter) {
  adapter.name = arguments.name;
  adapter.replace = arguments.replace;
  const client::Adapter added = connect_to_cluster(arguments.file).add_adapter(std::move(adapter));
  for (const std::string& warning : added.warnings) spdlog::warn("{}", warning);
  print_version(added);
}

void run_add(const AdapterArguments& arguments) {
  register_adapter(arguments, {.source = locate_source(arguments.source, {})});
}

void run_upload(const AdapterArguments& arguments) {
  register_adapter(arguments, {.files = client::read_adapter_folder(arguments.source)});
}

void run_blend(const AdapterArguments& arguments) { register_adapter(arguments, {.blend = arguments.blend}); }

void run_remove(const AdapterArguments& arguments) {
  connect_to_cluster(arguments.file).remove_adapter(arguments.name);
  fmt::print("removed {}\n", arguments.name);
}

void run_rollback(const AdapterArguments& arguments) {
  print_version(connect_to_cluster(arguments.file).roll_back_adapter(arguments.name, arguments.version));
}

// `current` is the version to mark; 0: they all are, and none is marked.
void print_adapters(const std::vector<client::Adapter>& adapters, bool json, int current) {
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows = {
      {"NAME", "VERSION", "FINGERPRINT", "SIZE", "ADDED", "SOURCE"}};
  for (const client::Adapter& adapter : adapters) {
    if (json) {
      list.push_back({{"name", adapter.name},
                      {"version", adapter.version},
                      {"current", !current || adapter.version == current},
                      {"fingerprint", adapter.fingerprint},
                      {"bytes", adapter.bytes},
                      {"created", adapter.created},
                      {"source", adapter.source}});
    } else {
      rows.push_back({adapter.name,
                      fmt::format("{}{}", adapter.version, adapter.version == current ? " (current)" : ""),
                      adapter.fingerprint.substr(0, 12), describe_bytes(adapter.bytes),
                      fmt::format("{:%F %R}", fmt::localtime(adapter.created)), adapter.source});
    }
  }
  if (json) return print_json(list);
  print_table(rows);
}

void run_list(const AdapterArguments& arguments) {
  const client::Client client = connect_to_cluster(arguments.file);
  std::vector<client::Adapter> adapters;
  client::AdapterPage page;
  do {
    page = client.list_adapters({.after = page.next});
    adapters.insert(adapters.end(), page.adapters.begin(), page.adapters.end());
  } while (!page.next.empty());
  print_adapters(adapters, arguments.json, 0);
}

void run_versions(const AdapterArguments& arguments) {
  const client::AdapterHistory history = connect_to_cluster(arguments.file).adapter_history(arguments.name);
  print_adapters(history.versions, arguments.json, history.current);
}

void run_check(const AdapterArguments& arguments) {
  const std::filesystem::path model = resolve_model(locate_model(arguments.model, {}), ModelFiles::text);
  const AdapterContent content =
      import_adapter(is_remote_source(arguments.source) ? fetch_adapter(arguments.source)
                                                        : absolute_from({}, arguments.source));
  const AdapterSummary summary = check_adapter(content, read_architecture(model), arguments.model);
  if (!content.text_files().empty()) ModelText(read_text_files(model)).overlaid_with(content.text_files());
  fmt::print("{}", describe(summary));
}

client::BlendPart parse_blend_part(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos) return {{text}};
  return {{text.substr(0, equals)}, static_cast<float>(parse_number(text.substr(equals + 1), -1000, 1000))};
}

}  // namespace

void add_adapter_commands(const Command& program) {
  const Command group = program.subcommand("adapter", "Add, list, check and remove adapters");
  const auto add = [&](const std::string& name, const std::string& description, auto action) {
    const Command command = group.subcommand(name, description);
    AdapterArguments& arguments = command.runs(action);
    if (action != run_check) take_cluster(command, arguments.file);
    if (action != run_check && action != run_list)
      command.option("name", "The adapter's name", arguments.name).required();
    if (action == run_add || action == run_upload || action == run_blend) {
      command.flag("--replace", "If the name is taken, make this its next version", arguments.replace);
    }
    if (action == run_list || action == run_versions) command.flag("--json", "As JSON", arguments.json);
    return std::pair<Command, AdapterArguments&>(command, arguments);
  };
  {
    const auto [command, arguments] = add("add", "Register an adapter that the head can read", run_add);
    command.option("source", "A folder, hf://OWNER/NAME or s3://BUCKET/PREFIX", arguments.source).required();
  }
  {
    const auto [command, arguments] = add("upload", "Register an adapter from this machine", run_upload);
    command.option("folder", "The adapter's folder", arguments.source).required();
  }
  {
    const auto [command, arguments] = add("blend", "Register a weighted combination of adapters", run_blend);
    client::Blend& blend = arguments.blend;
    command
        .option("parts", "Each is ADAPTER=WEIGHT",
                [&](const std::string& text) { blend.parts.push_back(parse_blend_part(text)); })
        .list()
        .required();
    command.option("--method", "linear (the default), ties, dare_linear, dare_ties or cat", blend.method);
    command.option("--density", "The share of values that TIES and DARE keep",
                   number_into(blend.density, 0, 1));
    command.option("--majority-sign", "For TIES: total (the default) or frequency", blend.majority_sign);
  }
  add("list", "List the registered adapters", run_list);
  add("versions", "List the versions that a name can go back to", run_versions);
  {
    const auto [command, arguments] = add("rollback", "Point a name at an earlier version", run_rollback);
    command.option("version", "Default: the one before the current",
                   number_into(arguments.version, 1, INT32_MAX));
  }
  add("remove", "Forget a name and its versions", run_remove);
  {
    const auto [command, arguments] =
        add("check", "Say what an adapter holds and costs; needs no cluster", run_check);
    command.option("source", "A folder, hf://OWNER/NAME or s3://BUCKET/PREFIX", arguments.source).required();
    command.option("--model", "The base model: a folder or a hub id", arguments.model).required();
  }
}

}  // namespace troupe
