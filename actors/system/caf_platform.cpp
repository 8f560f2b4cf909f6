#include <unistd.h>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/openssl/publish.hpp>
#include <caf/openssl/remote_actor.hpp>
#include <caf/send.hpp>
#include <caf/thread_hook.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <csignal>
#include <random>

#include "actors/protocol/failure.h"
#include "actors/system/caf_broker.h"
#include "actors/system/held_credentials.h"
#include "actors/system/platform.h"
#include "actors/system/preflight.h"
#include "actors/system/thread_sanitizer.h"
#include "actors/system/tls_hooks.h"

namespace troupe {
namespace {

// A task for an actor of this process. Only Cap'n Proto bytes leave the process, through the gateway.
struct Turn {
  Task run;
  Postmark postmark;
};

}  // namespace
}  // namespace troupe

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::Turn)

namespace troupe {
namespace {

using OnCrash = std::function<void(const std::string& cause)>;

// CAF ends an actor that throws. Its owner hears of it first, with the cause.
void report_crash(caf::scheduled_actor& actor, const OnCrash& on_crash) {
  actor.set_exception_handler([&on_crash](std::exception_ptr& thrown) -> caf::error {
    on_crash(attempt([&]() -> Done { std::rethrow_exception(thrown); }).failure().message);
    return caf::sec::runtime_error;
  });
}

using TaskHandle = caf::typed_actor<caf::reacts_to<Turn>>;

class TaskActor : public TaskHandle::base {
 public:
  TaskActor(caf::actor_config& config, Task end_turn, const OnCrash* on_crash)
      : TaskHandle::base(config), end_turn_(std::move(end_turn)) {
    report_crash(*this, *on_crash);
  }

  behavior_type make_behavior() override {
    return {[this](Turn& turn) {
      take_over(static_cast<caf::abstract_actor*>(this));
      std::exchange(turn.run, {})();
      if (end_turn_) end_turn_();
      hand_over(static_cast<caf::abstract_actor*>(this));
    }};
  }

 private:
  const Task end_turn_;
};

class CafMailbox final : public Mailbox {
 public:
  explicit CafMailbox(TaskHandle actor) : actor_(std::move(actor)) {}

  void post(Task task) override { receiver()->enqueue(seal(std::move(task)), nullptr); }

  void post_after(Milliseconds delay, Task task) override {
    caf::actor_clock& clock = actor_.home_system().clock();
    clock.schedule_message(clock.now() + delay, caf::actor_cast<caf::strong_actor_ptr>(actor_),
                           seal(std::move(task)));
  }

 private:
  caf::abstract_actor* receiver() const { return caf::actor_cast<caf::abstract_actor*>(actor_); }

  caf::mailbox_element_ptr seal(Task task) {
    auto element = caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, Turn{std::move(task)});
    hand_over(receiver());
    return element;
  }

  const TaskHandle actor_;
};

// The one actor of a process that others can reach.
using GatewayHandle = caf::typed_actor<caf::reacts_to<std::string>>;

class RemoteGateway final : public Remote {
 public:
  RemoteGateway(GatewayHandle ours, GatewayHandle theirs)
      : ours_(std::move(ours)), theirs_(std::move(theirs)), id_(to_string(theirs_.address())) {}

  void send(std::string bytes) const override { caf::send_as(ours_, theirs_, std::move(bytes)); }
  const std::string& id() const override { return id_; }

 private:
  const GatewayHandle ours_;
  const GatewayHandle theirs_;
  const std::string id_;
};

class GatewayActor : public GatewayHandle::base {
 public:
  GatewayActor(caf::actor_config& config, Gateway* listener, const OnCrash* on_crash)
      : GatewayHandle::base(config), listener_(listener) {
    report_crash(*this, *on_crash);
  }

  behavior_type make_behavior() override {
    // Nothing that a peer sends may end this actor.
    set_default_handler(caf::drop);
    set_error_handler([](caf::error&) {});
    set_exit_handler([this](caf::exit_msg& exit) {
      if (!current_sender()) quit(exit.reason);
    });
    set_down_handler([this](caf::down_msg& down) {
      take_over(this);
      if (const auto gone = remotes_.extract(down.source)) listener_->disconnected(gone.mapped()->id());
      hand_over(this);
      forget_departed_nodes(home_system());
    });
    return {[this](std::string& bytes) {
      take_over(this);
      if (current_sender()) listener_->received(sender(), std::move(bytes));
      hand_over(this);
    }};
  }

  void on_exit() override { remotes_.clear(); }

 private:
  const RemoteRef& sender() {
    const auto theirs = caf::actor_cast<GatewayHandle>(current_sender());
    RemoteRef& remote = remotes_[theirs.address()];
    if (!remote) {
      remote = std::make_shared<RemoteGateway>(caf::actor_cast<GatewayHandle>(this), theirs);
      monitor(theirs);
    }
    return remote;
  }

  Gateway* listener_;
  std::map<caf::actor_addr, RemoteRef> remotes_;
};

struct TlsHook : caf::thread_hook {
  void init(caf::actor_system&) override {}
  void thread_started() override { hook_tls_on_this_thread(); }
  void thread_terminates() override {}
};

// CAF tells processes apart by their ids and their machines' MAC addresses. In containers both may be the
// same, and then each takes the other for itself. This module starts after the one that chose that id.
class RandomNodeId final : public caf::actor_system::module {
 public:
  explicit RandomNodeId(caf::actor_system& system) : system_(system) {}
  static module* make(caf::actor_system& system, caf::detail::type_list<>) {
    return new RandomNodeId(system);
  }

  void init(caf::actor_system_config&) override {
    caf::node_id::default_data::host_id_type host;
    std::random_device device;
    for (uint8_t& byte : host) byte = device();
    const_cast<caf::node_id&>(system_.node()) = caf::make_node_id(getpid(), host);
  }
  void start() override {}
  void stop() override {}
  id_t id() const override { return opencl_manager; }  // a module's slot that we don't use
  void* subtype_ptr() override { return this; }

 private:
  caf::actor_system& system_;
};

struct CafConfig : caf::actor_system_config {
  CafConfig(const PlatformOptions& options, const client::Credentials& credentials) {
    load<caf::io::middleman>();
    load<RandomNodeId>();
    load<caf::openssl::manager>();
    add_thread_hook<TlsHook>();
    openssl_cafile = credentials.authority;
    openssl_certificate = credentials.certificate;
    openssl_key = credentials.key;
    // Work stealing spins when idle.
    set("scheduler.policy", caf::atom("sharing"));
    set("scheduler.max-threads", options.threads);
    // By default an actor keeps its thread until its mailbox is empty, which a lane's may never be.
    set("scheduler.max-throughput", 8);
    // The gateway does the decoding.
    set("middleman.workers", 0);
    // As seldom as the timeout allows, since a heartbeat breaks any handshake that is under way.
    set("middleman.heartbeat-interval", caf::timespan(options.peer_timeout / 4));
    set("middleman.connection-timeout", caf::timespan(options.peer_timeout));
  }
};

}  // namespace

class CafPlatform final : public Platform {
 public:
  explicit CafPlatform(PlatformOptions options) : options_(std::move(options)) {
    system_.middleman().run_later([] { leave_this_thread_unwatched(); });
    send_more_heartbeats(system_);
    let_go_of_logger();
  }

  [[gnu::noinline]] ~CafPlatform() override { stop(); }  // so that a sanitizer's stack shows it

  Instant now() const override { return caf::actor_clock::clock_type::now(); }
  int cores() const override { return static_cast<int>(std::thread::hardware_concurrency()); }

  uint64_t random() override {
    thread_local std::random_device device;
    return std::uniform_int_distribution<uint64_t>(1)(device);
  }

  std::shared_ptr<Mailbox> spawn(Threading threading, Task end_turn) override {
    caf::actor_config config;
    if (threading == Threading::own_thread) config.flags |= caf::abstract_actor::is_detached_flag;
    return std::make_shared<CafMailbox>(kept(system_.spawn_class<TaskActor, caf::no_spawn_options>(
        config, std::move(end_turn), &options_.on_crash)));
  }

  std::unique_ptr<Threads> start_threads(int count) override { return troupe::start_threads(count); }

  void stop() override {
    dialers_->stop();
    for (const caf::actor& actor : actors_) caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
    system_.await_all_actors_done();
    for (const caf::actor& actor : actors_) take_over(caf::actor_cast<caf::abstract_actor*>(actor));
    actors_.clear();
  }

  void open(Gateway& gateway) override {
    gateway_ = kept(system_.spawn<GatewayActor>(&gateway, &options_.on_crash));
  }

  int listen(const client::Address& address) override {
    const auto port = caf::openssl::publish(gateway_, address.port, address.host.c_str(), /*reuse=*/true);
    if (!port) {
      fail(ErrorKind::unavailable,
           "can't listen on {}:{}: the port is in use, or the address is not this machine's", address.host,
           address.port);
    }
    accept_only_speakers(system_, *port);
    return *port;
  }

  void connect(const client::Address& address, Callback<RemoteRef> done) override {
    dialers_->post([this, address, done = std::move(done)] { done(attempt([&] { return dial(address); })); });
  }

 private:
  // A thread that has made the system, or an actor, holds the system's logger. Another thread that destroyed
  // the system would wait for it for ever.
  static void let_go_of_logger() { caf::logger::set_current_actor_system(nullptr); }

  // Remembers the actor for stop().
  template <class Handle>
  Handle kept(Handle actor) {
    let_go_of_logger();
    const std::lock_guard lock(mutex_);
    actors_.push_back(caf::actor_cast<caf::actor>(actor));
    return actor;
  }

  RemoteRef dial(const client::Address& address) {
    // A heartbeat that falls within the handshake breaks it, which on a busy machine happens again and again.
    constexpr Milliseconds kLongest{10000}, kPause{40};
    const Instant deadline = now() + std::min(options_.peer_timeout, kLongest);
    for (; now() < deadline; std::this_thread::sleep_for(kPause)) {
      probe(address, std::min(options_.peer_timeout / 2, Milliseconds(2000)));
      auto theirs = caf::openssl::remote_actor<GatewayHandle>(system_, address.host, address.port);
      if (theirs) return std::make_shared<RemoteGateway>(gateway_, std::move(*theirs));
    }
    fail(ErrorKind::unavailable,
         "the TLS handshake with {}:{} failed: it is stalled, is not a node, or belongs to a cluster with "
         "other keys",
         address.host, address.port);
  }

  const PlatformOptions options_;
  const HeldCredentials credentials_{options_.credentials};
  CafConfig config_{options_, credentials_.paths()};
  caf::actor_system system_{config_};
  GatewayHandle gateway_;
  std::mutex mutex_;
  std::vector<caf::actor> actors_;
  const std::unique_ptr<Threads> dialers_ = troupe::start_threads(4);
};

std::unique_ptr<Platform> start_caf(PlatformOptions options) {
  // OpenSSL's write to a closed socket raises SIGPIPE. Threads inherit the mask that they start under.
  sigset_t sigpipe, before;
  sigemptyset(&sigpipe);
  sigaddset(&sigpipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
  const std::shared_ptr<void> restore(nullptr,
                                      [&](void*) { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::make_unique<CafPlatform>(std::move(options));
}

}  // namespace troupe
