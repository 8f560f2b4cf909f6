#include "actors/front/request.h"

#include "actors/front/usage_meter.h"

namespace troupe {
namespace {

constexpr int kFatalLosses = 2;
// For how long a request goes on trying while no worker can take it.
constexpr Seconds kPatience{30};
// So many answers stay on their leader's worker, or one for every so many tokens of the prompt. The rest gain
// more from other workers than from the cached prompt.
constexpr int kAnswersKeptTogether = 8;
constexpr int kTokensWorthAnAnswer = 16;

}  // namespace

Request::Request(Lane& lane, GroupKey group, uint64_t id, int choice,
                 std::shared_ptr<const Prepared> prepared)
    : lane_(lane), group_(std::move(group)), id_(id), choice_(choice), prepared_(std::move(prepared)) {}

template <class Work>
void Request::guarded(Work work) try {
  if (!over_) work();
} catch (...) {
  fail(current_failure());
}

void Request::start(Request* leader, Course course) {
  guarded([&] {
    transcript_.emplace(prepared_, choice_);
    deliver();
    steer(course);
    if (over_) return;
    if (leader && !leader->over_) return leader->followers_.push_back(shared_from_this());
    place("", /*ask_head=*/true);
  });
}

void Request::follow(const wire::WorkerAddress& worker) {
  guarded([&] {
    transcript_->borrow_scores();
    deliver();
    if (over_) return;
    if (choice_ < kAnswersKeptTogether || choice_ * kTokensWorthAnAnswer <= prepared_->job.prompt_length)
      return submit(worker);
    place("", /*ask_head=*/true);
  });
}

// A frozen request holds nothing on a worker. What it had computed stays in the prefix cache.
void Request::steer(Course course) {
  guarded([&] {
    frozen_ = course == Course::freeze;
    if (course == Course::abort) {
      aborted_ = true;
      transcript_->abort();
      deliver();
    } else if (frozen_) {
      parked_ |= worker_.has_value();
      withdraw();
    } else if (std::exchange(parked_, false)) {
      stuck_since_.reset();
      place("", /*ask_head=*/true);
    }
  });
}

void Request::advance(const std::string& worker, const wire::Progress& progress) {
  if (worker_ && worker == worker_->peer && progress.attempt == attempt_) guarded([&] { take(progress); });
}

void Request::take(const wire::Progress& progress) {
  const bool in_order = transcript_->accept(progress);
  if (!progress.tokens.empty()) {
    stuck_since_.reset();
    workers_cause_.reset();
    if (std::exchange(waits_, false)) lane_.listener(group_, /*stopped_waiting=*/true, /*ended=*/false);
  }
  if (transcript_->generated() > 0 || transcript_->finished()) {
    for (const auto& follower : std::exchange(followers_, {})) follower->follow(*worker_);
  }
  if (in_order && progress.ending == wire::Ending::none) return deliver();

  const wire::WorkerAddress worker = *worker_;
  if (progress.ending != wire::Ending::none) worker_.reset();
  deliver();
  if (over_) return;
  if (!in_order) return retry({FailureKind::unavailable, "a worker's tokens came out of order"}, worker.peer);
  if (progress.ending == wire::Ending::group_broke)
    return resume({worker.peer, true, "its group of shards broke"});
  if (progress.ending == wire::Ending::handed_over) {
    // Waiting its turn at a worker is not being stuck.
    if (stuck_since_) *stuck_since_ += lane_.now() - submitted_;
    return retry({FailureKind::unavailable, "its worker is being drained, or its group is forming"},
                 worker.peer);
  }
  // The time for retries begins anew with the first failure that a worker reports.
  if (!workers_cause_) stuck_since_.reset();
  workers_cause_ = progress.failure.value_or(Failure{FailureKind::internal, "the worker gave no cause"});
  if (progress.ending == wire::Ending::pool_too_small) {
    least_pool_tokens_ = worker.pool_tokens + 1;
    return place("", /*ask_head=*/true);
  }
  // Another node may have, or be able to get, the adapter.
  if (workers_cause_->kind == FailureKind::unavailable) return retry(*workers_cause_, worker.peer);
  fail(*workers_cause_);
}

void Request::peer_lost(const LostPeer& lost) {
  if (!worker_ || lost.peer != worker_->peer) return;
  if (!lane_.network.connected(lost.peer)) worker_.reset();
  guarded([&] { resume(lost); });
}

void Request::resume(const LostPeer& lost) {
  if (lost.was_reached && ++losses_ == kFatalLosses) {
    return fail({FailureKind::internal,
                 "two workers were lost while they served this request, so it is not given to a third"});
  }
  spdlog::info("request {} resumes after {} tokens: {}", prepared_->request.id, transcript_->generated(),
               lost.cause);
  if (lost.was_reached) stuck_since_.reset();
  retry({FailureKind::unavailable, lost.cause}, lost.peer);
}

// At once the first time, and then ever more slowly.
void Request::retry(const Failure& cause, const std::string& avoid) {
  withdraw();
  if (!stuck_since_) stuck_since_ = lane_.now();
  const auto stuck = std::chrono::duration_cast<Milliseconds>(lane_.now() - *stuck_since_);
  if (stuck > kPatience) return fail(cause);
  lane_.after(std::min<Milliseconds>(stuck / 2 + 1ms, 500ms), [self = shared_from_this(), avoid] {
    self->guarded([&] { self->place(avoid, /*ask_head=*/true); });
  });
}

// Asks the head for a worker, or else the front, which knows the workers but not their load.
void Request::place(const std::string& avoid, bool ask_head) {
  if ((parked_ = frozen_)) return;
  const wire::Job& job = prepared_->job;
  const int tokens = job.prompt_length + transcript_->generated();
  // With no max_tokens, the answer may end where its worker's context does.
  const int least_context =
      prepared_->request.max_tokens ? job.prompt_length + job.max_new_tokens : tokens + 1;
  const wire::Place question{job.content,   prepared_->version.adapter.bytes,
                             tokens,        prepared_->prefixes,
                             avoid,         attempt_ > 0,
                             least_context, least_pool_tokens_};
  ask_head = ask_head && lane_.network.connected(wire::kHead);
  const auto done = [self = shared_from_this(), avoid, ask_head](Result<wire::WorkerAddress> worker) {
    self->guarded([&] { self->placed(avoid, ask_head, worker); });
  };
  if (ask_head) return lane_.ask<wire::WorkerAddress>(wire::kHead, wire::ToScheduler(question), 1s, done);
  lane_.ask<wire::WorkerAddress>(lane_.network.self(), wire::ToFront(question), kQuickAnswer, done);
}

void Request::placed(const std::string& avoid, bool asked_head, Result<wire::WorkerAddress>& worker) {
  if (!worker.ok()) {
    if (asked_head) return place(avoid, /*ask_head=*/false);
    const Failure cause = workers_cause_.value_or(worker.failure());
    if (cause.kind == FailureKind::unavailable) return retry(cause, "");
    // A worker's refusal stands, since there is no larger pool, unless one that was lost comes back.
    return losses_ > 0 ? retry(worker.failure(), "") : fail(cause);
  }
  submit(worker.value());
}

void Request::submit(const wire::WorkerAddress& worker) {
  if ((parked_ = frozen_)) return;
  worker_ = worker;
  submitted_ = lane_.now();
  wire::Submit order{id_, ++attempt_, prepared_->version.adapter.name, transcript_->resume()};
  lane_.network.send(worker.peer, wire::ToWorker{worker.slot, std::move(order)});
}

void Request::withdraw() {
  if (worker_) lane_.network.send(worker_->peer, wire::ToWorker{worker_->slot, wire::Withdraw{id_}});
  worker_.reset();
}

// Tokens are billed before the client gets them. The n answers' prompt counts once, and its cached part is
// the first answer's.
void Request::bill() {
  if (waits_ && (!transcript_->finished() || aborted_)) return;
  Account& account = *prepared_->account;
  if (!std::exchange(prepared_->prompt_billed, true)) {
    account.requests += prepared_->request.continues_call ? 0 : 1;
    account.prompt_tokens += prepared_->job.prompt_length;
  }
  if (choice_ == 0)
    account.cached_tokens += transcript_->cached() - std::exchange(billed_cached_, transcript_->cached());
  account.generated_tokens +=
      transcript_->generated() - std::exchange(billed_generated_, transcript_->generated());
}

void Request::deliver() {
  bill();
  for (client::Update& update : transcript_->take_updates()) lane_.send(group_, std::move(update));
  if (transcript_->finished()) end();
}

void Request::fail(const Failure& failure) {
  lane_.send(group_, {.choice = choice_, .failure = failure});
  end();
  for (const auto& follower : std::exchange(followers_, {})) follower->end();
}

void Request::end() {
  if (std::exchange(over_, true)) return;
  withdraw();
  lane_.listener(group_, /*stopped_waiting=*/waits_, /*ended=*/true);
  lane_.forget(id_);
}

}  // namespace troupe
