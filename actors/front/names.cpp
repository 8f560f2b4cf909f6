#include "actors/front/names.h"

namespace troupe {
namespace {

// Long enough for a head to restart.
constexpr int kStoreTries = 20;
constexpr Milliseconds kStoreRetryDelay = 250ms;
constexpr size_t kCheckedNames = 4096;  // when subscribing again

}  // namespace

// The head drops a front after `peer_timeout`, and waits a second before it acknowledges without it.
Names::Names(const Actor& owner, wire::Version base, Milliseconds peer_timeout)
    : owner_(owner), base_(std::move(base)), shortest_pause_(std::clamp(peer_timeout / 2, 250ms, 500ms)) {}

void Names::watch() {
  const Instant before = std::exchange(watched_, owner_.now());
  if (watched_ - before <= shortest_pause_) return;
  ++pauses_;
  dials_to_fail_ = 2;  // one may have begun before the pause
}

void Names::head_lost(const LostPeer& lost) {
  watch();
  ++losses_;
  subscribed_ = false;
  dials_to_fail_ = lost.was_reached ? 1 : std::max(dials_to_fail_ - 1, 0);
}

template <class T>
void Names::ask_store(wire::ToStore question, std::function<void(Result<T>*)> done) {
  const auto answered = [this, done = std::move(done), losses = losses_, pauses = pauses_](Result<T> result) {
    if (losses != losses_) return done(nullptr);
    // All that the store said before has arrived.
    if (result.ok()) pauses_checked_ = std::max(pauses_checked_, pauses);
    done(&result);
  };
  owner_.ask<T>(wire::kHead, std::move(question), kSlowAnswer, answered);
}

void Names::resolve(const client::Model& model, const std::optional<client::Blend>& blend,
                    const Callback<wire::Version>& done) {
  if (!blend && (model.name.empty() || model.name == base_.adapter.name)) return done(base_);
  look_up({model, blend}, done, kStoreTries);
}

void Names::look_up(const wire::Resolve& question, const Callback<wire::Version>& done, int tries_left) {
  watch();
  const bool away = head_is_away();
  const wire::Version* known = question.blend ? nullptr : known_.use(question.model.name);
  if (known && (away || (subscribed_ && pauses_checked_ == pauses_))) return done(*known);
  if (tries_left == 0) {
    return done(Failure{FailureKind::unavailable,
                        "the head is away, and only adapters in recent use can be served", "model"});
  }
  const Task again = [=, this] { look_up(question, done, tries_left - 1); };
  if (away) return owner_.after(kStoreRetryDelay, again);
  ask_store<wire::Version>(question, [=, this](Result<wire::Version>* version) {
    if (!version) return again();
    if (!question.blend)
      changed({question.model.name, version->ok() ? std::optional(version->value()) : std::nullopt});
    done(std::move(*version));
  });
}

client::AdapterPage Names::list(const client::AdapterQuery& query) const {
  client::AdapterPage page;
  for (const auto& entry : known_.entries()) {
    if (entry.key > query.after) page.adapters.push_back(entry.value.adapter);
  }
  std::ranges::sort(page.adapters, {}, &client::Adapter::name);
  if (query.limit > 0 && std::ssize(page.adapters) > query.limit) {
    page.adapters.resize(query.limit);
    page.next = page.adapters.back().name;
  }
  return page;
}

void Names::subscribe() {
  wire::Subscribe question;
  for (const auto& entry : known_.entries()) {
    if (question.known.versions.size() < kCheckedNames) question.known.versions.push_back(entry.value);
  }
  ask_store<wire::Versions>(std::move(question), [this](Result<wire::Versions>* current) {
    if (!current) return;  // the node joins again
    if (!current->ok()) return owner_.after(kStoreRetryDelay, [this] { subscribe(); });
    subscribed_ = true;
    while (!known_.entries().empty()) known_.erase(known_.entries().back().key);
    for (const wire::Version& version : current->value().versions) known_.put(version.adapter.name, version);
  });
}

void Names::changed(const wire::NameChanged& change) {
  known_.erase(change.name);
  if (change.version) known_.put(change.name, *change.version);
}

}  // namespace troupe
