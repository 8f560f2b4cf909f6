#include "actors/front/names.h"

#include "actors/protocol/versions.h"
#include "actors/tenancy/rights.h"

namespace troupe {
namespace {

constexpr size_t kCheckedNames = 4096;  // when subscribing again
constexpr size_t kKeptPins = 4096;

// What NAME@3 means depends on whether the caller may use that whole string as a name, and on the source in
// which it would be looked for. So the key has both.
std::string pin_key(const wire::Resolve& question) {
  return question.model.name + '\0' + (may_use(question.caller, question.model.name) ? '+' : '-') +
         question.model.source;
}

}  // namespace

// The head drops a front after `peer_timeout`, and waits a second before it acknowledges without it.
Names::Names(const Actor& owner, wire::Version base, Milliseconds peer_timeout)
    : owner_(owner), base_(std::move(base)), shortest_pause_(std::clamp(peer_timeout / 2, 250ms, 500ms)) {}

void Names::watch() {
  const Instant before = std::exchange(watched_, owner_.now());
  if (watched_ - before <= shortest_pause_) return;
  ++pauses_;
  dials_to_fail_ = 2;  // since one dial may have begun before the pause
  silence_counts_ = false;
}

void Names::head_lost(const LostPeer& lost) {
  watch();
  ++losses_;
  subscribed_ = false;
  if (lost.was_reached) {
    dials_to_fail_ = 1;
    silence_counts_ = false;
  } else if (!lost.was_silent || std::exchange(silence_counts_, true)) {
    // The first silence may be that of the old connection's dead handle, with the head alive.
    dials_to_fail_ = std::max(dials_to_fail_ - 1, 0);
  }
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

void Names::resolve(const ErrandPointer& errand, const client::Model& model,
                    const std::optional<client::Blend>& blend, const Callback<wire::Versions>& done) {
  if (!blend && (model.name.empty() || model.name == base_.adapter.name))
    return done(wire::Versions{{base_}});
  look_up(errand, {model, blend, errand->caller}, done, tries_for_head(owner_.network));
}

const wire::Versions* Names::recall(const wire::Resolve& question) {
  if (question.blend) return nullptr;
  const wire::Versions* known =
      may_use(question.caller, question.model.name) ? known_.use(question.model.name) : nullptr;
  if (known || !pin_for(question.caller, question.model.name)) return known;
  const auto pin = pins_.find(pin_key(question));
  return pin == pins_.end() ? nullptr : &pin->second;
}

void Names::remember(const wire::Resolve& question, Result<wire::Versions>& answer) {
  const std::string& name = question.model.name;
  if (answer.ok() && busiest(answer.value()).adapter.name == name) {
    known_.put(name, answer.value());
    return;
  }
  if (may_use(question.caller, name)) known_.erase(name);
  pins_.erase(pin_key(question));
  if (pins_.size() == kKeptPins) pins_.clear();
  if (answer.ok()) pins_[pin_key(question)] = answer.value();
}

void Names::look_up(const ErrandPointer& errand, const wire::Resolve& question,
                    const Callback<wire::Versions>& done, int tries_left) {
  watch();
  const bool away = head_is_away();
  const wire::Versions* known = recall(question);
  if (known && (away || (subscribed_ && pauses_checked_ == pauses_))) return done(*known);
  if (tries_left == 0 || errand->dropped) {
    return done(Failure{FailureKind::unavailable,
                        "the head is away, and only adapters in recent use can be served", "model"});
  }
  const Task again = [=, this] { look_up(errand, question, done, tries_left - 1); };
  if (away) return owner_.after(kHeadRetryDelay, again);
  errand->reached_head = true;
  ask_store<wire::Versions>(question, [=, this](Result<wire::Versions>* found) {
    errand->reached_head = false;
    if (!found) return again();
    if (!question.blend) remember(question, *found);
    done(std::move(*found));
  });
}

client::AdapterPage Names::list(const wire::ListAdapters& question) const {
  const client::AdapterQuery& query = question.query;
  client::AdapterPage page;
  for (const auto& entry : known_.entries()) {
    if (entry.key > query.after && may_use(question.caller, entry.key))
      page.adapters.push_back(busiest(entry.value).adapter);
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
    if (question.known.names.size() < kCheckedNames) question.known.names.push_back(entry.value);
  }
  ask_store<wire::Releases>(std::move(question), [this](Result<wire::Releases>* current) {
    if (!current) return;  // the node joins again
    if (!current->ok()) return owner_.after(kHeadRetryDelay, [this] { subscribe(); });
    subscribed_ = true;
    while (!known_.entries().empty()) known_.erase(known_.entries().back().key);
    pins_.clear();
    for (const wire::Versions& live : current->value().names) known_.put(busiest(live).adapter.name, live);
  });
}

void Names::changed(const wire::NameChanged& change) {
  known_.erase(change.name);
  if (!change.live.versions.empty()) known_.put(change.name, change.live);
  // Drops the pins that are this name, or this name with a version: the keys that go on with \0 or with @.
  for (const char next : {'\0', '@'})
    pins_.erase(pins_.lower_bound(change.name + next),
                pins_.lower_bound(change.name + static_cast<char>(next + 1)));
}

}  // namespace troupe
