#include "actors/system/actor_system.h"

#include <spdlog/spdlog.h>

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

#include "actors/protocol/failure.h"
#include "actors/protocol/local.h"
#include "actors/system/departed_nodes.h"
#include "actors/system/preflight.h"
#include "actors/system/thread_sanitizer.h"
#include "actors/system/tls_errors.h"

namespace troupe {
namespace {

template <class Message>
struct Letter {
  Sender from;
  Message message;
  Postmark postmark;
};

// What an actor does when something that it waited for has come.
struct Continuation {
  Task run;
  Postmark postmark;
};

}  // namespace
}  // namespace troupe

// These stay within a process. Only Cap'n Proto bytes leave it, through the gateway.
template <class Message>
struct caf::allowed_unsafe_message_type<troupe::Letter<Message>> : std::true_type {};
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::Continuation)

namespace troupe {
namespace {

// CAF would end an actor for an exception, and all its other work with it.
void take_turn(caf::abstract_actor* actor, const Task& task) {
  take_over(actor);
  try {
    task();
  } catch (...) {
    spdlog::error("an actor dropped a message: {}", current_failure().message);
  }
  hand_over(actor);
}

template <class Message>
using Handle = caf::typed_actor<caf::reacts_to<Letter<Message>>, caf::reacts_to<Continuation>,
                                caf::reacts_to<Letter<LostPeer>>>;

template <class Message>
class TypedActor : public Handle<Message>::base {
 public:
  TypedActor(caf::actor_config& config, std::unique_ptr<Behavior<Message>> behavior)
      : Handle<Message>::base(config), behavior_(std::move(behavior)) {}

  typename Handle<Message>::behavior_type make_behavior() override {
    return {[this](Letter<Message>& letter) {
              take_turn(this, [&] { behavior_->receive(letter.from, std::move(letter.message)); });
            },
            [this](Continuation& continuation) {
              take_turn(this, [&] { std::exchange(continuation.run, {})(); });
            },
            [this](const Letter<LostPeer>& news) {
              take_turn(this, [&] { behavior_->peer_lost(news.message); });
            }};
  }

  void on_exit() override {
    take_turn(this, [&] { behavior_.reset(); });
  }

 private:
  std::unique_ptr<Behavior<Message>> behavior_;
};

template <class Message>
class TypedInbox final : public Inbox<Message> {
 public:
  explicit TypedInbox(Handle<Message> actor) : actor_(std::move(actor)) {}

  void deliver(Sender from, Message message) override {
    send(Letter<Message>{std::move(from), std::move(message)});
  }
  void notify(LostPeer lost) override { send(Letter<LostPeer>{{}, std::move(lost)}); }
  void post(Task task) override { send(Continuation{std::move(task)}); }
  void post_after(Milliseconds delay, Task task) override {
    caf::actor_clock& clock = actor_.home_system().clock();
    clock.schedule_message(clock.now() + delay, caf::actor_cast<caf::strong_actor_ptr>(actor_),
                           seal(Continuation{std::move(task)}));
  }
  void quit() override {
    hand_over(receiver());
    caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown);
  }

 private:
  caf::abstract_actor* receiver() const { return caf::actor_cast<caf::abstract_actor*>(actor_); }

  template <class Content>
  caf::mailbox_element_ptr seal(Content content) {
    auto element = caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(content));
    hand_over(receiver());
    return element;
  }

  template <class Content>
  void send(Content content) {
    receiver()->enqueue(seal(std::move(content)), nullptr);
  }

  Handle<Message> actor_;
};

// The one actor of a process that others can reach.
using Gateway = caf::typed_actor<caf::reacts_to<std::string>>;

class RemoteGateway final : public Remote {
 public:
  RemoteGateway(Gateway ours, Gateway theirs)
      : ours_(std::move(ours)), theirs_(std::move(theirs)), id_(to_string(theirs_.address())) {}

  void send(std::string bytes) const override { caf::send_as(ours_, theirs_, std::move(bytes)); }
  const std::string& id() const override { return id_; }

 private:
  Gateway ours_;
  Gateway theirs_;
  std::string id_;
};

class GatewayActor : public Gateway::base {
 public:
  GatewayActor(caf::actor_config& config, GatewayListener* listener)
      : Gateway::base(config), listener_(listener) {}

  behavior_type make_behavior() override {
    // Nothing that a peer sends may end this actor.
    set_default_handler(caf::drop);
    set_error_handler([](caf::error&) {});
    set_exit_handler([this](caf::exit_msg& exit) {
      if (!current_sender()) quit(exit.reason);
    });
    set_down_handler([this](caf::down_msg& down) {
      const auto gone = remotes_.extract(down.source);
      if (gone) take_turn(this, [&] { listener_->disconnected(gone.mapped()->id()); });
      forget_departed_nodes(home_system());
    });
    return {[this](std::string& bytes) {
      if (current_sender()) take_turn(this, [&] { listener_->received(sender(), std::move(bytes)); });
    }};
  }

  void on_exit() override { remotes_.clear(); }

 private:
  const RemoteRef& sender() {
    const auto theirs = caf::actor_cast<Gateway>(current_sender());
    RemoteRef& remote = remotes_[theirs.address()];
    if (!remote) {
      remote = std::make_shared<RemoteGateway>(caf::actor_cast<Gateway>(this), theirs);
      monitor(theirs);
    }
    return remote;
  }

  GatewayListener* listener_;
  std::map<caf::actor_addr, RemoteRef> remotes_;
};

// OpenSSL's write to a closed socket raises SIGPIPE. Threads started meanwhile inherit the mask.
class SigpipeBlocked {
 public:
  SigpipeBlocked() {
    sigset_t sigpipe;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before_);
  }
  ~SigpipeBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

struct TlsErrorHook : caf::thread_hook {
  void init(caf::actor_system&) override {}
  void thread_started() override { isolate_tls_errors_on_this_thread(); }
  void thread_terminates() override {}
};

}  // namespace

struct CafConfig : caf::actor_system_config {
  CafConfig(const client::Credentials& credentials, Milliseconds peer_timeout, int threads) {
    load<caf::io::middleman>();
    load<caf::openssl::manager>();
    add_thread_hook<TlsErrorHook>();
    openssl_cafile = credentials.authority;
    openssl_certificate = credentials.certificate;
    openssl_key = credentials.key;
    // Work stealing spins when idle.
    set("scheduler.policy", caf::atom("sharing"));
    set("scheduler.max-threads", threads);
    // The gateway does the decoding.
    set("middleman.workers", 0);
    // As seldom as the timeout allows, since each also ends the handshakes under way. Network's own pings
    // keep a link alive to a peer whose timeout is shorter than ours.
    set("middleman.heartbeat-interval", caf::timespan(peer_timeout / 4));
    set("middleman.connection-timeout", caf::timespan(peer_timeout));
  }
};

struct ActorSystem::Caf {
  Caf(const client::Credentials& credentials, Milliseconds peer_timeout, int threads)
      : config(credentials, peer_timeout, threads), system(config), peer_timeout(peer_timeout) {}
  [[gnu::noinline]] ~Caf() = default;  // so that a sanitizer's stack shows ~ActorSystem

  CafConfig config;
  caf::actor_system system;
  Milliseconds peer_timeout;
  Gateway gateway;
};

ActorSystem::ActorSystem(const client::Credentials& credentials, Milliseconds peer_timeout, int threads,
                         GatewayListener& listener) {
  check_credentials(credentials);
  const SigpipeBlocked blocked;
  caf_ = std::make_unique<Caf>(credentials, peer_timeout, threads);
  caf_->system.middleman().run_later([] { leave_this_thread_unwatched(); });
  caf_->gateway = caf_->system.spawn<GatewayActor>(&listener);
}

ActorSystem::~ActorSystem() = default;

void ActorSystem::await_actors() {
  caf::anon_send_exit(caf_->gateway, caf::exit_reason::user_shutdown);
  caf_->system.await_all_actors_done();
}

int ActorSystem::listen(const client::Address& address) {
  const auto port = caf::openssl::publish(caf_->gateway, address.port, address.host.c_str(), /*reuse=*/true);
  if (port) return *port;
  fail(ErrorKind::unavailable,
       "can't listen on {}:{}: the port is in use, or the address is not this machine's", address.host,
       address.port);
}

RemoteRef ActorSystem::connect(const client::Address& address) {
  // A heartbeat that falls within the handshake breaks it, which on a busy machine happens again and again.
  constexpr Milliseconds kLongest{10000}, kPause{40};
  const auto deadline = std::chrono::steady_clock::now() + std::min(caf_->peer_timeout, kLongest);
  for (; std::chrono::steady_clock::now() < deadline; std::this_thread::sleep_for(kPause)) {
    probe(address, std::min(caf_->peer_timeout / 2, Milliseconds(2000)));
    auto theirs = caf::openssl::remote_actor<Gateway>(caf_->system, address.host, address.port);
    if (theirs) return std::make_shared<RemoteGateway>(caf_->gateway, std::move(*theirs));
  }
  fail(ErrorKind::unavailable,
       "the TLS handshake with {}:{} failed: it is stalled, is not a node, or belongs to a cluster with "
       "other keys",
       address.host, address.port);
}

template <class Message>
ActorRef<Message> ActorSystem::spawn(std::unique_ptr<Behavior<Message>> behavior, Threading threading) {
  caf::actor_config config;
  if (threading == Threading::own_thread) config.flags |= caf::abstract_actor::is_detached_flag;
  return std::make_shared<TypedInbox<Message>>(
      caf_->system.spawn_class<TypedActor<Message>, caf::no_spawn_options>(config, std::move(behavior)));
}

template <class Message>
using Owned = std::unique_ptr<Behavior<Message>>;

template ActorRef<wire::RequestMessage> ActorSystem::spawn(Owned<wire::RequestMessage>, Threading);
template ActorRef<wire::TokenizerMessage> ActorSystem::spawn(Owned<wire::TokenizerMessage>, Threading);
template ActorRef<wire::ToScheduler> ActorSystem::spawn(Owned<wire::ToScheduler>, Threading);
template ActorRef<wire::ToStore> ActorSystem::spawn(Owned<wire::ToStore>, Threading);
template ActorRef<wire::CacheMessage> ActorSystem::spawn(Owned<wire::CacheMessage>, Threading);
template ActorRef<wire::WorkerMessage> ActorSystem::spawn(Owned<wire::WorkerMessage>, Threading);
template ActorRef<wire::FrontMessage> ActorSystem::spawn(Owned<wire::FrontMessage>, Threading);
template ActorRef<wire::ToAgent> ActorSystem::spawn(Owned<wire::ToAgent>, Threading);

}  // namespace troupe
