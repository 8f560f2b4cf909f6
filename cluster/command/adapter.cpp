#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include "actors/tenancy/rights.h"
#include "cluster/command/commands.h"
#include "cluster/command/target.h"
#include "cluster/config/config.h"
#include "cluster/http/documents.h"
#include "runtime/adapter/check.h"
#include "runtime/adapter/import.h"
#include "runtime/adapter/saved_files.h"
#include "runtime/common/json.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/source/source.h"
#include "runtime/text/model_text.h"

namespace troupe {
namespace {

struct AdapterArguments {
  Target target;
  std::string name;
  std::string source;
  std::string model;
  std::string quantization = "none";
  std::string note;
  client::Blend blend;
  std::vector<client::VersionWeight> weights;
  int version = 0;
  bool replace = false;
  bool stage = false;
  bool json = false;

  std::string route() const { return "adapters/" + Remote::escape(name); }
};

void print_version(const Json& adapter) {
  fmt::print("{} {} version {} ({})\n", cell(adapter.at("name")),
             adapter.at("traffic") > 0 ? "is at" : "has staged", cell(adapter.at("version")),
             cell(adapter.at("fingerprint")).substr(0, 12));
}

Json send_adapter(const Remote& remote, const client::NewAdapter& adapter) {
  Json body = {
      {"name", adapter.name}, {"replace", adapter.replace}, {"stage", adapter.stage}, {"note", adapter.note}};
  if (!adapter.files.empty()) return remote.upload("adapters", body, adapter.files);
  if (const auto& blend = adapter.blend) {
    body["blend"] = {
        {"method", blend->method}, {"density", blend->density}, {"majority_sign", blend->majority_sign}};
    for (const auto& part : blend->parts)
      body["blend"]["parts"].push_back({{"adapter", part.model.name}, {"weight", part.weight}});
  } else {
    body["source"] = adapter.source;
  }
  return remote.post("adapters", body);
}

void register_adapter(const AdapterArguments& arguments, client::NewAdapter adapter) {
  adapter.name = arguments.name;
  adapter.replace = arguments.replace;
  adapter.stage = arguments.stage;
  adapter.note = arguments.note;
  const Target& target = arguments.target;
  const Json added = target.is_url() ? send_adapter(target.remote(), adapter)
                                     : http::added_json(target.client().add_adapter(std::move(adapter)));
  for (const Json& warning : added.at("warnings")) spdlog::warn("{}", cell(warning));
  print_version(added);
}

void run_add(const AdapterArguments& arguments) {
  const std::string located = locate_source(arguments.source, {});
  std::error_code ignored;
  // NAME@VERSION is a stored adapter, unless a folder has that name.
  const bool stored = split_version(arguments.source) && !std::filesystem::exists(located, ignored);
  register_adapter(arguments, {.source = stored || arguments.target.is_url() ? arguments.source : located});
}

void run_upload(const AdapterArguments& arguments) {
  if (const auto warning = SavedFiles(arguments.source).warning()) spdlog::warn("{}", *warning);
  register_adapter(arguments, {.files = client::read_adapter_folder(arguments.source)});
}

void run_blend(const AdapterArguments& arguments) { register_adapter(arguments, {.blend = arguments.blend}); }

void run_remove(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  target.is_url() ? target.remote().remove(arguments.route())
                  : target.client().remove_adapter(arguments.name);
  fmt::print("removed {}\n", arguments.name);
}

void run_rollback(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  const Json body = arguments.version ? Json{{"version", arguments.version}} : Json::object();
  print_version(target.is_url() ? target.remote().post(arguments.route() + "/rollback", body)
                                : http::adapter_json(
                                      target.client().roll_back_adapter(arguments.name, arguments.version)));
}

void run_note(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  if (target.is_url()) {
    target.remote().post(arguments.route() + "/note",
                         {{"version", arguments.version}, {"note", arguments.note}});
  } else {
    target.client().annotate_adapter(arguments.name, arguments.version, arguments.note);
  }
  fmt::print("noted on {}@{}\n", arguments.name, arguments.version);
}

// The table marks the version `current`. A list of many names passes 0: there, any with traffic is current.
void print_adapters(Json adapters, bool json, int current) {
  for (Json& adapter : adapters) {
    adapter["current"] = current ? adapter.at("version") == current : adapter.at("traffic") > 0;
    if (json) continue;
    adapter["version"] = cell(adapter["version"]) + (adapter["version"] == current ? " (current)" : "");
    adapter["fingerprint"] = cell(adapter["fingerprint"]).substr(0, 12);
    adapter["size"] = describe_bytes(adapter.at("bytes"));
    adapter["added"] = fmt::format("{:%F %R}", fmt::localtime(adapter.at("created").get<time_t>()));
    adapter["traffic"] = fmt::format("{:.3g}%", 100 * adapter["traffic"].get<double>());
  }
  if (json) return print_json(adapters);
  print_columns(adapters, {"name", "version", "fingerprint", "size", "added", "source", "traffic", "note"});
}

void run_list(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  Json adapters = Json::array();
  for (Json after = ""; !after.is_null();) {
    const Json page = target.is_url() ? target.remote().get("adapters", {{"after", after}})
                                      : http::page_json(target.client().list_adapters({.after = after}));
    adapters.insert(adapters.end(), page.at("adapters").begin(), page.at("adapters").end());
    after = page.at("next");
  }
  print_adapters(std::move(adapters), arguments.json, 0);
}

void run_versions(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  const Json history =
      target.is_url() ? target.remote().get(arguments.route())
                      : http::history_json(arguments.name, target.client().adapter_history(arguments.name));
  print_adapters(history.at("versions"), arguments.json, history.at("current"));
}

void run_traffic(const AdapterArguments& arguments) {
  const Target& target = arguments.target;
  Json weights = Json::object();
  for (const auto& [version, weight] : arguments.weights) {
    if (!weights.emplace(std::to_string(version), weight).second)
      throw UsageError(fmt::format("version {} is given twice", version));
  }
  const Json history =
      target.is_url() ? target.remote().post(arguments.route() + "/traffic", {{"weights", weights}})
                      : http::history_json(arguments.name,
                                           target.client().split_traffic(arguments.name, arguments.weights));
  print_adapters(history.at("versions"), arguments.json, history.at("current"));
}

void run_check(const AdapterArguments& arguments) {
  const std::filesystem::path model = resolve_model(locate_model(arguments.model, {}), ModelFiles::text);
  const bool remote = is_remote_source(arguments.source);
  const auto folder = remote ? fetch_adapter(arguments.source) : absolute_from({}, arguments.source);
  const AdapterContent content = import_adapter(folder);
  AdapterSummary summary = check_adapter(
      content, read_architecture(model, parse_quantisation(arguments.quantization)), arguments.model);
  if (auto warning = remote ? checkpoint_warning(arguments.source, folder) : SavedFiles(folder).warning())
    summary.warnings.push_back(std::move(*warning));
  if (!content.text_files().empty()) ModelText(read_text_files(model)).overlaid_with(content.text_files());
  fmt::print("{}", describe(summary));
}

client::BlendPart parse_blend_part(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos) return {{text}};
  return {{text.substr(0, equals)}, static_cast<float>(parse_number(text.substr(equals + 1), -1000, 1000))};
}

client::VersionWeight parse_version_weight(const std::string& text) {
  const size_t equals = text.find('=');
  return {static_cast<int>(parse_integer(text.substr(0, equals), 1, INT32_MAX)),
          equals == std::string::npos ? 1 : parse_number(text.substr(equals + 1), 0, 1e9)};
}

}  // namespace

void add_adapter_commands(const Command& program) {
  const Command group = program.subcommand("adapter", "Add, list, check and remove adapters");
  const auto add = [&](const std::string& name, const std::string& description, auto action) {
    const Command command = group.subcommand(name, description);
    AdapterArguments& arguments = command.runs(action);
    if (action != run_check) take_target(command, arguments.target);
    if (action != run_check && action != run_list)
      command.option("name", "The adapter's name", arguments.name).required();
    if (action == run_add || action == run_upload || action == run_blend) {
      command.flag("--replace", "If the name is taken, make this its next version", arguments.replace);
      command.flag("--stage", "Store the next version, and leave the live one as it is", arguments.stage);
      command.option("--note", "What to remember of this version", arguments.note);
    }
    if (action == run_list || action == run_versions || action == run_traffic)
      command.flag("--json", "As JSON", arguments.json);
    return std::pair<Command, AdapterArguments&>(command, arguments);
  };
  {
    const auto [command, arguments] = add("add", "Register an adapter that the head can read", run_add);
    command
        .option("source", "A folder, hf://OWNER/NAME, s3://BUCKET/PREFIX or NAME@VERSION", arguments.source)
        .required();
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
  add("versions", "List a name's versions", run_versions);
  {
    const auto [command, arguments] = add("rollback", "Point a name at an earlier version", run_rollback);
    command.option("version", "Default: the one that was live before",
                   number_into(arguments.version, 1, INT32_MAX));
  }
  {
    const auto [command, arguments] =
        add("traffic", "Make a version live, or split a name's requests", run_traffic);
    command
        .option("weights", "A version, or several as VERSION=WEIGHT",
                [&weights = arguments.weights](const std::string& text) {
                  weights.push_back(parse_version_weight(text));
                })
        .list()
        .required();
  }
  {
    const auto [command, arguments] = add("note", "Set the note on a version", run_note);
    command.option("version", "Its number", number_into(arguments.version, 1, INT32_MAX)).required();
    command.option("text", "The note", arguments.note).required();
  }
  add("remove", "Forget a name and its versions", run_remove);
  {
    const auto [command, arguments] =
        add("check", "Say what an adapter holds and costs; needs no cluster", run_check);
    command.option("source", "A folder, hf://OWNER/NAME or s3://BUCKET/PREFIX", arguments.source).required();
    command.option("--model", "The base model: a folder or a hub id", arguments.model).required();
    command.option("--quantization", "As in nodes.yaml: nf4 or fp8, at load", arguments.quantization);
  }
}

}  // namespace troupe
