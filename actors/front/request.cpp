#include "actors/front/request.h"

#include "actors/system/actor.h"
#include "runtime/policy/clock.h"

namespace troupe {
namespace {

constexpr int kFatalLosses = 2;
// For how long a request goes on trying while no worker can take it.
constexpr Seconds kPatience{30};

// One answer, from the worker's choice to the last token. If its worker is lost it resumes on another.
class Request final : public Actor<Request, wire::RequestMessage> {
 public:
  Request(Network& network, RequestSettings settings)
      : Actor(network), settings_(std::move(settings)), transcript_(settings_.prepared, settings_.choice) {}

  void start() {
    deliver();
    if (!over_) place("");
  }

  void on(const Sender& from, const wire::Progress& progress) {
    if (!worker_ || from.peer != worker_->peer || progress.attempt != attempt_) return;
    const bool in_order = transcript_.accept(progress);
    if (progress.ending != wire::Ending::none) worker_.reset();
    if (!progress.tokens.empty()) {
      stuck_since_.reset();
      if (!std::exchange(runs_, true)) settings_.front->deliver({}, wire::RequestRuns{settings_.id});
    }
    deliver();
    if (over_) return;
    if (!in_order) return retry({FailureKind::unavailable, "a worker's tokens came out of order"}, from.peer);
    if (progress.ending == wire::Ending::handed_over) {
      return retry({FailureKind::unavailable, "its worker is being drained, or its group is forming"},
                   from.peer);
    }
    if (progress.ending == wire::Ending::group_broke)
      return resume({from.peer, true, "its group of shards broke"});
    if (progress.ending != wire::Ending::failed) return;
    const Failure failure =
        progress.failure.value_or(Failure{FailureKind::internal, "the worker gave no cause"});
    // Another node may have, or be able to get, the adapter.
    failure.kind == FailureKind::unavailable ? retry(failure, from.peer) : fail(failure);
  }

  void on(const Sender&, wire::Cancel) { end(); }

  void peer_lost(const LostPeer& lost) override {
    if (!worker_ || lost.peer != worker_->peer) return;
    if (!network_.connected(lost.peer)) worker_.reset();
    resume(lost);
  }

 private:
  void resume(const LostPeer& lost) {
    if (lost.was_reached && ++losses_ == kFatalLosses) {
      return fail({FailureKind::internal,
                   "two workers were lost while they served this request, so it is not given to a third"});
    }
    spdlog::info("request {} resumes after {} tokens: {}", settings_.prepared->request.id,
                 transcript_.generated(), lost.cause);
    if (lost.was_reached) stuck_since_.reset();
    retry({FailureKind::unavailable, lost.cause}, lost.peer);
  }

  void place(const std::string& avoid) {
    if (over_) return;
    const Prepared& prepared = *settings_.prepared;
    const wire::Place question{prepared.job.content,
                               prepared.version.adapter.bytes,
                               prepared.job.prompt_length + transcript_.generated(),
                               prepared.prefixes,
                               avoid,
                               attempt_ > 0};
    const auto placed = [this](Result<wire::WorkerAddress> worker) {
      if (!over_) worker.ok() ? submit(worker.value()) : retry(worker.failure(), "");
    };
    // The front knows the workers too, though not their load.
    const auto ask_front = [=, this] {
      ask<wire::WorkerAddress>(network_.self(), wire::ToFront(question), kQuickAnswer, placed);
    };
    if (!network_.connected(wire::kHead)) return ask_front();
    ask<wire::WorkerAddress>(
        wire::kHead, wire::ToScheduler(question), 1s,
        [=](const Result<wire::WorkerAddress>& worker) { worker.ok() ? placed(worker) : ask_front(); });
  }

  void submit(const wire::WorkerAddress& worker) {
    worker_ = worker;
    const std::string& name = settings_.prepared->version.adapter.name;
    tell_worker(wire::Submit{settings_.id, ++attempt_, name, transcript_.resume()});
  }

  void tell_worker(wire::WorkerMessage message) {
    network_.send(worker_->peer, wire::ToWorker{worker_->slot, std::move(message)});
  }

  void withdraw() {
    if (worker_) tell_worker(wire::Withdraw{settings_.id});
    worker_.reset();
  }

  // At once the first time, and then ever more slowly.
  void retry(const Failure& cause, const std::string& avoid) {
    withdraw();
    if (!stuck_since_) stuck_since_ = Clock::now();
    const auto stuck = std::chrono::duration_cast<Milliseconds>(Clock::now() - *stuck_since_);
    if (stuck > kPatience) return fail(cause);
    inbox_->post_after(std::min<Milliseconds>(stuck / 2 + 1ms, 500ms), [=, this] { place(avoid); });
  }

  void deliver() {
    for (client::Update& update : transcript_.take_updates()) send(std::move(update));
    if (transcript_.finished()) end();
  }

  void send(client::Update update) {
    if (!network_.connected(settings_.client)) return;
    network_.send(settings_.client, wire::ToClient{settings_.generation, std::move(update)});
  }

  void fail(const Failure& failure) {
    send({.choice = settings_.choice, .failure = failure});
    end();
  }

  void end() {
    withdraw();
    if (!std::exchange(over_, true)) settings_.front->deliver({}, wire::RequestEnded{settings_.id});
  }

  RequestSettings settings_;
  Transcript transcript_;
  std::optional<wire::WorkerAddress> worker_;  // of the present attempt
  int attempt_ = 0;
  int losses_ = 0;
  std::optional<Instant> stuck_since_;
  bool runs_ = false;
  bool over_ = false;
};

}  // namespace

ActorRef<wire::RequestMessage> spawn_request(Network& network, RequestSettings settings) {
  return Request::spawn(network, std::move(settings));
}

}  // namespace troupe
