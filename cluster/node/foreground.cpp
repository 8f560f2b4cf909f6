#include "cluster/node/foreground.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>

#include "cluster/host/logs.h"
#include "cluster/host/planning.h"
#include "cluster/host/specs.h"
#include "cluster/keys/authority.h"
#include "cluster/node/foreground_spec.h"
#include "cluster/node/node_process.h"
#include "cluster/node/probes.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr std::chrono::minutes kAdapterRetry{1};

// Does for one node, from within its process, what `cluster up` and the supervisor do from outside.
class Foreground {
 public:
  explicit Foreground(const ForegroundOptions& options)
      : options_(options),
        seen_(read_if_present(options.file).value_or("")),
        config_(read_config(options.file)),
        state_(config_.state_dir),
        as_given_(foreground_spec(config_, options)),
        probes_(options.probes) {
    start_logging(name(), config_.shared);
    spec_ = plan_nodes(state_, {as_given_})[0].spec;
    create_folders_durably(state_.folder(name()));
    lock_ = try_lock_file(state_.lock(name()));
    if (!lock_) fail(ErrorKind::conflict, "node {} runs here already", name());
    install_keys_and_address(config_, spec_);
    publish();
  }

  ~Foreground() {
    std::error_code ignored;
    std::filesystem::remove(state_.wanted(name()), ignored);
    if (name() != options_.node) std::filesystem::remove_all(state_.folder(name()), ignored);
  }

  void serve() {
    serve_node(state_, spec_,
               {.answer_first = std::bind_front(&Probes::answer, &probes_),
                .look = std::bind_front(&Foreground::look, this)});
  }

 private:
  const std::string& name() const { return as_given_.node.name; }

  void look(const Node& node) {
    const std::optional<client::Status> cluster = probes_.look_at(node);
    if (stop_requested()) return;
    follow_file();
    if (!spec_.head) return;
    retry_adapters();
    forget_dead_replicas(node.client(), *cluster);
  }

  void publish() {
    save_record(state_.spec(name()), spec_);
    if (spec_.head) save_record(state_.head_plan(), HeadPlan{config_.adapters});
    if (spec_.head || !std::filesystem::exists(state_.wanted(name()))) ask_to_serve();
  }

  // A head answers a new token by registering the file's adapters.
  void ask_to_serve() {
    write_durably(state_.wanted(name()), token_ = random_hex(8));
    retry_at_ = from_now(kAdapterRetry);
  }

  void follow_file() {
    const auto& https = spec_.front;
    const std::string certificate =
        https.certificate.empty() ? "" : read_if_present(https.certificate).value_or("");
    const bool renewed = std::exchange(seen_certificate_, certificate).value_or(certificate) != certificate;
    const std::string text = read_if_present(options_.file).value_or("");
    if (std::exchange(seen_, text) == text && !renewed) return;

    // A file with a mistake is reported once, and changes nothing.
    ClusterConfig config = read_config(options_.file);
    const NodeSpec fresh = foreground_spec(config, options_);
    if (needs_restart(as_given_, fresh)) spdlog::warn("some of the new settings apply only after a restart");
    config_ = std::move(config);
    if (fresh.node.http) spec_.front = fresh.front;
    spec_.shared.log_level = fresh.shared.log_level;
    if (spec_.head) spec_.head->adapter_dirs = config_.adapter_dirs;
    publish();
    spdlog::info("read {} again", options_.file.string());
  }

  // An adapter may have failed only because the hub was away, or a volume was not yet filled.
  void retry_adapters() {
    if (!has_passed(retry_at_)) return;
    const auto report = load_record<NodeReport>(state_.report(name()));
    if (report && report->token == token_ && !report->error.empty()) ask_to_serve();
  }

  // A replica that was killed comes back under another name, so the head would list it as down for ever.
  void forget_dead_replicas(const client::Client& client, const client::Status& cluster) {
    std::map<std::string, Deadline> still_down;
    for (const client::NodeStatus& node : cluster.nodes) {
      if (node.state != client::NodeState::down ||
          std::ranges::count(config_.nodes, node.name, &NodeConfig::name))
        continue;
      const auto patience = in_milliseconds(spec_.shared.peer_timeout_seconds + spec_.shared.grace_seconds);
      const Deadline until = forget_at_.emplace(node.name, from_now(patience)).first->second;
      if (has_passed(until)) {
        client.drain(node.name, [](const auto&) {});
      } else {
        still_down[node.name] = until;
      }
    }
    forget_at_ = std::move(still_down);
  }

  const ForegroundOptions options_;
  std::string seen_;  // the file's text. It is read before the settings, so that no edit is missed.
  std::optional<std::string> seen_certificate_;
  ClusterConfig config_;
  const StateDir state_;
  const NodeSpec as_given_;  // at the start
  NodeSpec spec_;            // with the chosen ports, and the settings that have changed since
  Probes probes_;
  Descriptor lock_;
  std::string token_;
  Deadline retry_at_;
  std::map<std::string, Deadline> forget_at_;  // by name
};

}  // namespace

void run_in_foreground(const ForegroundOptions& options) {
  // A container's first process gets only the signals that it handles. Until it serves, it may simply exit.
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { _exit(0); });
  std::signal(SIGPIPE, SIG_IGN);
  Foreground(options).serve();
}

}  // namespace troupe
