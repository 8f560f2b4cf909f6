#include "tests/simulation/storm/workload.h"

namespace troupe::simulation {
namespace {

constexpr int kVersions = 9;

std::string label_of(const std::string& name, size_t entry) {
  return fmt::format("change {} of {}", entry, name);
}

}  // namespace

// Ends an open call. `done` runs as the world's own task, since the client would only log what it throws.
template <class T>
Callback<T> Workload::in_world(const std::function<void(Result<T>&)>& done) {
  return [=, this](const Result<T>& result) {
    --open_calls_;
    world_.after(0s, [done, result = result]() mutable { done(result); });
  };
}

void Workload::burst() {
  const std::string front = stage_.any_front();
  for (int i = world_.between(1, 3); i > 0; --i)
    request(front, world_.one_in(5) ? "base" : stage_.any_name(), 60);
}

void Workload::request_each_name(const std::string& host) {
  for (const auto& [name, ledger] : stage_.ledgers)
    request(stage_.clients.contains(host) ? host : stage_.any_front(), name, 4);
}

void Workload::request(const std::string& front, const std::string& name, int most_tokens) {
  client::Request asked = toy_request(name, world_.between(1, 40), world_.between(1, most_tokens));
  asked.id = fmt::format("r{}", ++requests_);
  asked.n = world_.one_in(8) ? 3 : 1;
  asked.tenant = world_.one_in(2) ? "one" : "other";
  world_.note(fmt::format("{} for {} begins at {}", asked.id, name, front));
  const Cast* node = world_.one_in(2) ? stage_.cluster.hosts.at(front).cast.get() : nullptr;
  const std::shared_ptr<Answer> answer =
      stage_.cluster.generate(node ? client::Client(node->connection()) : stage_.clients.at(front), asked);
  open_[asked.id] = {front, node != nullptr};
  answer->on_start = [this, front](const Answer& started) {
    check_name(started, front, started.fingerprint);
  };
  answer->on_end = std::bind_front(&Workload::ended, this, front);
  if (!world_.one_in(10)) return;
  world_.after(world_.up_to(300ms), [this, answer] {
    open_.erase(answer->request.id);
    answer->generation.cancel();
  });
}

void Workload::ended(const std::string& front, const Answer& answer) {
  world_.note(
      fmt::format("{} ends: {}", answer.request.id, answer.failure ? answer.failure->message : "whole"));
  open_.erase(answer.request.id);
  stage_.report.answered += !answer.failure;
  if (!answer.failure) return;
  if (answer.failure->message.starts_with("there is no model"))
    return check_name(answer, front, NameLedger::kAbsent);
  ++stage_.report.failed;
  excuses_.explain(answer.request.id, *answer.failure, front, answer.began, /*needs_head=*/!stage_.elects);
}

void Workload::check_name(const Answer& answer, const std::string& front, const std::string& fingerprint) {
  const std::string& name = answer.request.model.name;
  if (name == "base") return require(fingerprint == "base", "{} got an adapter", answer.request.id);
  const Instant horizon = excuses_.horizon(front, answer.began);
  require(stage_.ledgers.at(name).allows(fingerprint, horizon),
          "{} found {} to be '{:.6}', which it no longer was", answer.request.id, name, fingerprint);
}

void Workload::change(const std::string& name) {
  const std::string front = stage_.any_front();
  const int kind = world_.between(0, 5);
  const ToyAdapter& toy = toy_adapter(world_.between(0, kVersions - 1));
  const std::string goal = kind == 0   ? NameLedger::kAbsent
                           : kind == 1 ? NameLedger::kAnyVersion
                                       : toy.fingerprint;
  const size_t entry = stage_.ledgers[name].begin(goal, world_.now());
  const client::Client client = stage_.clients.at(front).on_behalf_of({.via = label_of(name, entry)});
  world_.note(fmt::format("change {} of {} to '{:.6}' begins at {}", entry, name, goal, front));
  ++open_calls_;
  const auto done =
      in_world<client::Adapter>(std::bind_front(&Workload::changed, this, name, entry, front, world_.now()));
  if (kind == 0) {
    return client.remove_adapter(name, [done](const Result<Done>& removed) {
      done(removed.ok() ? Result<client::Adapter>(client::Adapter{}) : removed.failure());
    });
  }
  if (kind == 1) return client.roll_back_adapter(name, 0, done);
  if (kind == 2)
    return client.add_adapter({name, "", client::read_adapter_folder(toy.folder), {}, true}, done);
  client.add_adapter({.name = name, .source = toy.folder, .replace = true}, done);
}

void Workload::changed(const std::string& name, size_t entry, const std::string& front, Instant began,
                       Result<client::Adapter>& result) {
  world_.note(fmt::format(
      "change {} of {}: {}", entry, name,
      result.ok() ? "acknowledged " + result.value().fingerprint.substr(0, 6) : result.failure().message));
  stage_.report.changes += result.ok();
  if (result.ok()) {
    stage_.receipts.acknowledged(label_of(name, entry));
    if (after_next_change) std::exchange(after_next_change, nullptr)();
    world_.after(1us, [=, this] { request(stage_.any_front(), name, 4); });
    return stage_.ledgers[name].acknowledge(entry, result.value().fingerprint, world_.now());
  }
  const Failure& failure = result.failure();
  const auto says = [&](const char* words) { return failure.message.find(words) != std::string::npos; };
  if (failure.kind == FailureKind::not_found || says("catalogue") || says("nothing can be changed") ||
      says("second head")) {
    stage_.ledgers[name].refuse(entry);
    stage_.receipts.refused(label_of(name, entry));
  }
  if (failure.kind != FailureKind::not_found)
    excuses_.explain("a change", failure, front, began, /*needs_head=*/true);
}

void Workload::drain(const std::string& host) {
  world_.note("drains " + host);
  const std::string front = stage_.any_front();
  // Until the node has ended, which makes a fault of its own.
  const size_t fault = excuses_.record({host}, 0s);
  excuses_.set_end(fault, Instant::max());
  ++open_calls_;
  stage_.clients.at(front).drain(
      host, in_world<Done>([=, this, began = world_.now()](Result<Done>& drained) {
        excuses_.set_end(fault,
                         world_.now() + (drained.ok() ? kAftermath + kElectionTime * stage_.elects : 1min));
        if (!drained.ok())
          excuses_.explain("a drain", drained.failure(), front, began, /*needs_head=*/true, /*own_faults=*/1);
      }));
}

void Workload::pause() {
  using enum client::SteeringAction;
  const auto steer = [this](client::SteeringAction action) {
    world_.note(action == resume ? "resumes a tenant" : "pauses a tenant");
    stage_.clients.at(stage_.any_front()).steer({.action = action, .tenant = "one"}, [](const auto&) {});
  };
  for (int i = 0; i < 3; ++i) burst();
  world_.after(world_.up_to(300ms),
               std::bind_front(steer, world_.one_in(2) ? pause_and_keep : pause_and_wait));
  world_.after(300ms + world_.up_to(2s), std::bind_front(steer, resume));
  has_paused_ = true;
}

void Workload::end_pause() {
  const client::Steering order{.action = client::SteeringAction::resume, .tenant = "one"};
  // A drained front may be about to restart.
  for (int tries = 0; has_paused_; ++tries) {
    require(tries < 20, "a tenant can't be resumed");
    has_paused_ = !stage_.cluster
                       .await<client::Steered>(
                           [&](auto done) { stage_.clients.at(stage_.any_front()).steer(order, done); })
                       .ok();
  }
}

void Workload::replace_client() {
  if (open_calls_ > 0) return;
  const std::string front = stage_.any_front();
  world_.note("replaces the client of " + front);
  std::erase_if(open_, [&](const auto& each) { return each.second == Caller(front, false); });
  stage_.clients.at(front) = stage_.cluster.connect(front);
}

void Workload::node_ended(const std::string& host) {
  std::erase_if(open_, [&](const auto& each) { return each.second == Caller(host, true); });
}

void Workload::await_quiet() {
  const bool quiet =
      world_.run_until([this] { return open_.empty() && open_calls_ == 0; }, Cluster::kPatience);
  require(quiet, "{} never ended", open_.empty() ? "a call" : open_.begin()->first);
}

}  // namespace troupe::simulation
