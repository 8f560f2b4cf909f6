#include "actors/client/connection.h"

#include <spdlog/spdlog.h>

namespace troupe::client {
namespace {

thread_local bool running_callback = false;

}  // namespace

void run_callback(const Task& callback) {
  running_callback = true;
  try {
    callback();
  } catch (...) {
    spdlog::error("a client's callback threw: {}", current_failure().message);
  }
  running_callback = false;
}

void forbid_in_callback() {
  if (running_callback) throw Error({FailureKind::invalid, "a callback must not make a blocking call"});
}

uint64_t Subscribers::add(int answers, std::function<void(Update)> on_update) {
  const std::lock_guard lock(mutex_);
  subscribers_[++last_generation_] = std::make_shared<Subscriber>(Subscriber{answers, std::move(on_update)});
  return last_generation_;
}

void Subscribers::cancel(uint64_t generation) {
  std::unique_lock lock(mutex_);
  const auto cancelled = subscribers_.extract(generation);
  lock.unlock();
  if (cancelled) network_.send(front_, wire::ToFront(wire::Cancel{generation}));
}

void Subscribers::deliver(wire::ToClient message) {
  thread->post([self = shared_from_this(), message = std::move(message)]() mutable {
    for (auto& [generation, update] : message.updates) self->dispatch(generation, std::move(update));
  });
}

void Subscribers::lost(const LostPeer& lost) {
  if (lost.peer != front_ && lost.peer != network_.self()) return;
  const std::lock_guard lock(mutex_);
  wire::ToClient failures;
  for (const auto& [generation, subscriber] : subscribers_)
    failures.updates.push_back({generation, {.failure = Failure{FailureKind::unavailable, lost.cause}}});
  deliver(std::move(failures));
}

void Subscribers::dispatch(uint64_t generation, Update update) {
  std::unique_lock lock(mutex_);
  const auto found = subscribers_.find(generation);
  if (found == subscribers_.end()) return;
  const std::shared_ptr<Subscriber> subscriber = found->second;
  if (update.finish && --subscriber->unfinished == 0) subscribers_.erase(found);
  lock.unlock();
  // Its other answers may still be running.
  if (update.failure) cancel(generation);
  update.last = update.failure || subscriber->unfinished == 0;

  // A scored prompt arrives in parts, and the user gets it whole with the next other news.
  if (!update.prompt.empty() || !subscriber->prompts.empty()) {
    std::vector<Token>& prompt = subscriber->prompts[update.choice];
    std::ranges::move(update.prompt, std::back_inserter(prompt));
    if (!update.start && update.tokens.empty() && !update.finish && !update.failure) return;
    update.prompt = std::move(prompt);
    subscriber->prompts.erase(update.choice);
  }
  run_callback([&] { subscriber->on_update(std::move(update)); });
}

Connection::Connection(std::unique_ptr<Platform> platform, const std::vector<Address>& fronts)
    : platform_(std::move(platform)),
      network_(std::make_shared<Network>(*platform_, "client")),
      front_(wire::kAnyFront),
      subscribers_(std::make_shared<Subscribers>(*network_, front_)) {
  network_->set_addresses(front_, fronts);
  const auto deliver = [subscribers = subscribers_](const Sender&, wire::Body body) {
    if (auto* message = std::get_if<wire::ToClient>(&body)) subscribers->deliver(std::move(*message));
  };
  network_->set_routes(
      {deliver, [subscribers = subscribers_](const LostPeer& lost) { subscribers->lost(lost); }});
}

Connection::Connection(std::shared_ptr<Network> node)
    : network_(std::move(node)),
      front_(network_->self()),
      subscribers_(std::make_shared<Subscribers>(*network_, front_)) {}

Connection::~Connection() {
  if (platform_) network_->close();
  // If a callback destroys the connection, the remaining callbacks run later. This keeps the network for
  // them.
  subscribers_->thread->post([network = network_] {});
  subscribers_->thread->finish();
}

}  // namespace troupe::client
