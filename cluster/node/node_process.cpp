#include "cluster/node/node_process.h"

#include <spdlog/spdlog.h>

#include <condition_variable>
#include <csignal>
#include <thread>

#include "cluster/grpc/server.h"
#include "cluster/host/logs.h"
#include "cluster/host/process.h"
#include "cluster/http/front.h"
#include "cluster/node/autoscaler.h"
#include "cluster/node/declared_adapters.h"
#include "cluster/node/device_processes.h"
#include "cluster/node/join_service.h"
#include "cluster/node/node_settings.h"
#include "runtime/common/error.h"
#include "runtime/common/spool.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeToFlush = 2s;  // for replies whose requests have ended

class NodeProcess {
 public:
  NodeProcess(StateDir state, NodeSpec spec, NodeOnlooker onlooker)
      : state_(std::move(state)), spec_(std::move(spec)), onlooker_(std::move(onlooker)) {
    set_spool_folder(std::filesystem::absolute(state_.folder(name())));
    if (!spec_.working_folder.empty()) std::filesystem::current_path(spec_.working_folder);
    // First, so that a port in use shows before a long load.
    if (spec_.node.http) front_.emplace(front_options(spec_), onlooker_.answer_first);
    if (spec_.node.grpc) start_grpc();
    if (spec_.head && spec_.head->autoscale) autoscaler_.emplace(state_, spec_);
    node_.emplace(settings());
    if (spec_.head && !spec_.foreground) join_service_.emplace(state_, spec_, node_->client());
    if (needs_device_processes(spec_)) devices_.emplace(state_, spec_);
  }

  ~NodeProcess() { stop_requested() = true; }  // ends whatever the autoscaler waits for

  void serve() {
    catch_stop_signals();  // until now a signal could simply end the process
    std::string answered;
    for (; !stop_requested(); nap(100ms)) {
      const auto token = read_if_present(state_.wanted(name()));
      if (!token) break;
      if (*token != answered && await_admission()) answer(answered = *token);
      // `up` gives a running standby node no new token, so the spec is watched too.
      if (spec_was_written()) tolerating([&] { take_up_spec(); });
      if (devices_ && !stop_requested()) tolerating([&] { devices_->tend(serving_); });
      if (!spec_.foreground) tolerating([&] { rotate_log(state_.log(name())); });
    }
    finish();
  }

 private:
  const std::string& name() const { return spec_.node.name; }

  http::Options front_options(const NodeSpec& spec) const {
    http::Options options = spec.front;
    options.host = spec_.node.http->host;
    options.port = spec_.node.http->port;
    return options;
  }

  void start_grpc() try {
    grpc_.emplace(*spec_.node.grpc, spec_.front, *front_);
    spdlog::info("gRPC is at {}", spec_.node.grpc->text());
  } catch (const Error& error) {
    if (!spec_.node.grpc_if_free) throw;
    spdlog::warn("gRPC is off, unless --grpc-port names another port: {}", error.what());
  }

  bool spec_was_written() {
    std::error_code ignored;
    const auto written = std::filesystem::last_write_time(state_.spec(name()), ignored);
    return std::exchange(spec_written_, written) != written;
  }

  // Applies the settings that need no restart.
  void take_up_spec() {
    const NodeSpec spec = load_record<NodeSpec>(state_.spec(name())).value_or(spec_);
    set_log_level(spec.shared);
    if (spec_.head && spec.head) node_->set_adapter_dirs(spec.head->adapter_dirs);
    if (front_ && spec.node.http) front_->configure(front_options(spec));
  }

  NodeSettings settings() {
    NodeSettings settings = settings_of(state_, spec_);
    if (needs_device_processes(spec_)) {
      settings.workers.clear();
      settings.devices_elsewhere = spec_.node.devices;
    }
    if (spec_.head) {
      HeadSettings& head = settings.head.emplace(head_settings_of(state_, name(), *spec_.head));
      if (autoscaler_) head.autoscaling = autoscaler_->hooks();
    }
    settings.on_stop = [this] { dismissed_ = true, stop_requested() = true; };
    return settings;
  }

  // Returns false if the node is told to stop meanwhile. It gives up only if it has never served, and never
  // in the foreground, where whoever watches the probes decides.
  bool await_admission() {
    for (const Deadline deadline = from_now(kTimeToJoin); !node_->wait_until_ready(100ms);) {
      if (stop_requested()) return false;
      if (devices_) {
        devices_->tend(serving_);  // they load their weights meanwhile, and keep the deadline themselves
      } else if (!serving_ && !spec_.foreground && has_passed(deadline)) {
        if (!spec_.heads.empty())
          fail(ErrorKind::unavailable, "no head leads; their logs tell whether they reach etcd");
        fail(ErrorKind::unavailable, "the head at {} does not answer", spec_.head_address.text());
      }
    }
    return true;
  }

  // The file's adapters come before the front opens, so that its first request finds them.
  void answer(const std::string& token) {
    NodeReport report{.token = token, .serving = true};
    report.error = tolerating([&] {
      take_up_spec();
      if (spec_.head && spec_.head->first)
        register_declared_adapters(state_, node_->client().on_behalf_of({.via = kDeclaredVia}));
    });
    if (!std::exchange(serving_, true)) {
      if (front_) front_->serve(node_->client(), spec_.shared.name);
      spdlog::info("ready{}", front_ ? " at " + front_->url() : "");
      if (onlooker_.look) looking_ = std::jthread([this](const std::stop_token& stop) { look_until(stop); });
    }
    tolerating([&] { save_record(state_.report(name()), report); });
  }

  void look_until(const std::stop_token& stop) const {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    for (std::condition_variable_any never; !stop.stop_requested();) {
      const bool can_serve_alone = !front_ || front_->knows_keys();
      if (can_serve_alone) tolerating([&] { onlooker_.look(*node_); });
      never.wait_for(lock, stop, can_serve_alone ? 1000ms : 50ms, [] { return false; });
    }
  }

  void finish() {
    spdlog::info("stopping");
    if (dismissed_) {
      std::filesystem::remove(state_.wanted(name()));
      if (front_) front_->stop(kTimeToFlush);
    } else {
      const Deadline deadline = from_now(in_milliseconds(spec_.shared.grace_seconds));
      if (front_) front_->stop(in_milliseconds(spec_.shared.grace_seconds));
      node_->finish_requests(
          std::max(0ms, std::chrono::ceil<std::chrono::milliseconds>(deadline - from_now(0ms))));
    }
    looking_ = {};
    devices_.reset();
    grpc_.reset();
    front_.reset();
    join_service_.reset();
    stop_requested() = true;
    node_.reset();
    stop_requested() = false;
    if (dismissed_ && autoscaler_) autoscaler_->release_all();
  }

  // For what must not end a node that serves, such as a full disk. Returns the error.
  template <class Work>
  static std::string tolerating(Work work) {
    try {
      work();
      return {};
    } catch (const std::exception& error) {
      spdlog::error("{}", error.what());
      return error.what();
    }
  }

  StateDir state_;
  NodeSpec spec_;
  NodeOnlooker onlooker_;
  std::filesystem::file_time_type spec_written_;
  bool serving_ = false;
  std::atomic<bool> dismissed_ = false;  // drained, or the cluster has shut down
  std::optional<Autoscaler> autoscaler_;
  std::optional<Node> node_;
  std::optional<http::Front> front_;
  std::optional<rpc::Server> grpc_;
  std::optional<JoinService> join_service_;
  std::optional<DeviceProcesses> devices_;
  std::jthread looking_;
};

}  // namespace

void serve_node(const StateDir& state, const NodeSpec& spec, NodeOnlooker onlooker) {
  NodeProcess(state, spec, std::move(onlooker)).serve();
}

int run_node(const StateDir& state, const std::string& name) {
  std::signal(SIGPIPE, SIG_IGN);
  const Descriptor lock = try_lock_file(state.lock(name));
  if (!lock || !std::filesystem::exists(state.wanted(name))) return 0;
  try {
    const NodeSpec spec = decode_record<NodeSpec>(read_if_present(state.spec(name)).value_or(""), "its spec");
    start_logging(name, spec.shared);
    serve_node(state, spec);
    return 0;
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    if (const auto token = read_if_present(state.wanted(name))) {
      save_record(state.report(name), NodeReport{*token, error.what()});
    }
    return 1;
  }
}

}  // namespace troupe
