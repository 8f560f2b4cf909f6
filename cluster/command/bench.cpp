#include <spdlog/spdlog.h>

#include "actors/tenancy/rights.h"
#include "bench/load/load.h"
#include "bench/load/random_adapter.h"
#include "cluster/command/commands.h"
#include "cluster/host/process.h"
#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

struct BenchArguments {
  std::string target;
  load::Options load;
  int random_adapters = 0;
  std::vector<int> ranks = {16};
  std::vector<std::string> modules;
  bool json = false;
};

// Registered for as long as this object lives.
class BenchAdapters {
 public:
  explicit BenchAdapters(client::Client client) : client_(std::move(client)) {}
  ~BenchAdapters() {
    try {
      for (const std::string& name : names_) client_.remove_adapter(name);
    } catch (const client::Error& error) {
      spdlog::warn("adapters named bench-* are left behind: {}", error.what());
    }
  }

  const std::vector<std::string>& add(const BenchArguments& arguments, const Architecture& architecture) {
    spdlog::info("adding {} random adapters", arguments.random_adapters);
    const ScratchFolder folder(std::filesystem::temp_directory_path());
    for (int number = 0; number < arguments.random_adapters; ++number) {
      throw_if_stop_requested();
      const int rank = arguments.ranks[number % arguments.ranks.size()];
      load::write_random_adapter(folder.path(), architecture, rank, arguments.modules, number);
      const std::string name = fmt::format("bench-{}-r{}", number, rank);
      names_.push_back(
          client_.add_adapter({.name = name, .files = client::read_adapter_folder(folder.path())}).name);
    }
    return names_;
  }

 private:
  client::Client client_;
  std::vector<std::string> names_;
};

// Takes the first front's URL. If the head is on this machine, it also takes the least limited of its keys.
void aim_at_cluster(load::Options& options, const StateDir& state, const ClusterRecord& record) {
  if (record.urls.empty()) refuse("the cluster has no HTTP front");
  options.url = record.urls[0];
  const NodeSpec head = load_or_default<NodeSpec>(state.spec(record.members[0].name));
  if (!options.api_key.empty() || head.front.tenants.empty()) return;
  const auto fitness = [&](const http::Tenant& tenant) {
    const auto admitted = [&](const std::string& model) {
      return model == head.shared.name || any_pattern_admits(tenant.adapters, model);
    };
    return std::tuple(std::ranges::all_of(options.models, admitted), may_use_all(tenant),
                      tenant.requests_per_minute == 0 && tenant.tokens_per_minute == 0, tenant.admin);
  };
  options.api_key = std::ranges::max(head.front.tenants, {}, fitness).key;
}

void run_bench(const BenchArguments& arguments) {
  catch_stop_signals();
  load::Options options = arguments.load;
  options.cancel = &stop_requested();
  std::optional<BenchAdapters> adapters;
  if (arguments.target.find("://") != std::string::npos) {
    if (arguments.random_adapters) throw UsageError("--random-adapters needs a nodes.yaml, not a URL");
    options.url = arguments.target;
  } else {
    adapters.emplace(connect_to_cluster(arguments.target));
    const StateDir state(read_state_dir(arguments.target));
    const auto record = load_or_default<ClusterRecord>(state.record());
    if (record.members.empty()) refuse("`cluster up` did not start this cluster, so give a front's URL");
    if (arguments.random_adapters) {
      const auto& names = adapters->add(arguments, read_architecture(record.model_folder));
      options.models.insert(options.models.end(), names.begin(), names.end());
    }
    aim_at_cluster(options, state, record);
  }
  const load::Report report = load::run(options);
  const std::string text = arguments.json ? load::to_json(report) : load::to_table(report);
  fmt::print("{}{}", text, text.ends_with('\n') ? "" : "\n");
  if (report.failed) fail(ErrorKind::unavailable, "{} requests failed", report.failed);
}

}  // namespace

void add_bench_command(const Command& program) {
  using Text = const std::string&;
  const Command command = program.subcommand("bench", "Load a cluster, or any OpenAI-compatible server");
  auto& arguments = command.runs(run_bench);
  load::Options& options = arguments.load;
  command.option("target", "A running cluster's nodes.yaml, or a URL", arguments.target).required();
  command.option("--model,--adapter", "Whom to ask, the most popular first; default: all", options.models)
      .list();
  command.option("--zipf", "Model k is asked in proportion to 1 / k^VALUE; default: 1",
                 number_into(options.zipf, 0, 100));
  command.flag("--uniform", "As --zipf 0", [&] { options.zipf = 0; });
  command.flag("--round-robin", "Ask the models in turn", options.round_robin);
  command.option("--random-adapters", "Add so many for the run, and ask those",
                 number_into(arguments.random_adapters, 1, 1e6));
  command.option("--ranks", "Theirs in turn, such as 8,16,64; default: 16", [&](Text text) {
    arguments.ranks.clear();
    for (Text rank : split_list(text)) arguments.ranks.push_back(parse_integer(rank, 1, 1024));
    if (arguments.ranks.empty()) refuse("give at least one");
  });
  command.option("--modules", "Theirs, such as q_proj,v_proj; default: every linear layer",
                 [&](Text text) { arguments.modules = split_list(text); });
  command.option("--requests,-n", "Default: 200", number_into(options.requests, 1, 1e7));
  command.option("--rate", "Poisson arrivals a second", number_into(options.rate, 0, 1e6));
  command.option("--concurrency,-c", "Default: 16, or with --rate 4096",
                 number_into(options.concurrency, 1, 1e6));
  command.option("--input-tokens", "A length or a range; default: 8-512",
                 [&](Text text) { options.input_tokens = load::parse_range(text); });
  command.option("--output-tokens", "Likewise",
                 [&](Text text) { options.output_tokens = load::parse_range(text); });
  command.flag("--text-prompts", "For a server that takes no token ids", options.text_prompts);
  command.option("--seed", "Default: 0", number_into(options.seed, 0, 1e15));
  command.option("--extra-body", "A JSON object to merge into each request", options.extra_body);
  command.option("--timeout", "Of one request; default: 10m",
                 [&](Text text) { options.timeout = in_whole_seconds(parse_duration(text)); });
  command
      .option("--api-key", "Default for a cluster: one from its file that may use the models",
              options.api_key)
      .or_from("TROUPE_API_KEY");
  command.flag("--json", "Report as JSON", arguments.json);
}

}  // namespace troupe
