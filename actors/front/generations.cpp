#include "actors/front/generations.h"

#include "actors/protocol/versions.h"
#include "runtime/common/sha256.h"

namespace troupe {
namespace {

constexpr size_t kMaxWaitingPauses = 256;  // of one tenant

// A user's place in a name's split of traffic: from 0 to 1, and the same on every front.
double lot_of(const std::string& adapter, const std::string& user) {
  const Sha256 hash = sha256(adapter + '\0' + user);
  return (hash[0] << 16 | hash[1] << 8 | hash[2]) / double{1 << 24};
}

}  // namespace

Generations::Generations(const Actor& front, Parts parts)
    : gates(front, std::bind_front(&Generations::flow_changed, this)),
      front_(front),
      parts_(std::move(parts)) {
  const auto listener = [this](const GroupKey& key, bool stopped_waiting, bool ended) {
    front_.post([=, this] { count_down(key, stopped_waiting, ended); });
  };
  lanes_.resize(std::clamp(front.network.platform().cores() / 4, 2, 8));
  for (auto& lane : lanes_) lane = std::make_unique<Lane>(front.network, listener);
}

void Generations::advance(const std::string& worker, wire::Step step) const {
  std::map<Lane*, std::vector<wire::Progress>> parts;
  for (wire::Progress& progress : step.progress)
    parts[&lane_of(progress.request)].push_back(std::move(progress));
  // In the lanes' own order, so that a simulation replays.
  for (const auto& lane : lanes_) {
    if (auto part = parts.extract(lane.get())) lane->advance(worker, std::move(part.mapped()));
  }
}

void Generations::notify(const LostPeer& lost) const {
  for (const auto& lane : lanes_) lane->notify(lost);
}

void Generations::open(const Sender& from, wire::Generate order) {
  check_limits(order.request);
  if (closed_) fail(ErrorKind::unavailable, "this node is stopping");
  const GroupKey key(from.peer, order.generation);
  if (groups_.contains(key)) refuse("generation {} is already running", order.generation);
  waiting_.admit(order.request.tenant, order.request.n);
  front_.network.answer(from, Done{});

  Group& group = groups_[key];
  group.request = std::move(order.request);
  group.id = group.request.id;
  group.handle = group.request.handle;
  order.caller.tenant = group.request.tenant;
  order.caller.weight = group.request.tenant_weight;
  order.caller.call = front_.network.unique_id();  // so that it is dropped without its caller's other prompts
  group.errand = std::make_shared<Errand>(Errand{std::move(order.caller)});
  group.waiting = group.request.n;
  // Below 2^53, so that it survives a JSON reader that has only doubles.
  if (!group.request.sampling.seed) group.request.sampling.seed = front_.network.platform().random() >> 12;
  group.at_gate = gates.of(group.tenant()).flow != wire::Flow::open;
  if (!group.at_gate) resolve(key, group);
}

// The next step in preparing a group, unless it has been cancelled. Any failure ends the group.
template <class T>
Callback<T> Generations::step_of(const GroupKey& key,
                                 void (Generations::*step)(const GroupKey&, Group&, T&)) {
  return [=, this](Result<T> result) {
    const auto group = groups_.find(key);
    if (group == groups_.end()) return;
    try {
      (this->*step)(key, group->second, result.value());
    } catch (...) {
      front_.network.send(key.first, wire::ToClient{{{key.second, {.failure = current_failure()}}}});
      cancel(key);
    }
  };
}

void Generations::resolve(const GroupKey& key, Group& group) {
  parts_.names.resolve(group.errand, group.request.model, group.request.blend,
                       step_of<wire::Versions>(key, &Generations::resolved));
}

void Generations::resolved(const GroupKey& key, Group& group, wire::Versions& live) {
  double lot = 0;
  if (live.versions.size() > 1) {
    const std::string& user = group.request.user;
    lot = lot_of(live.versions[0].adapter.name,
                 user.empty() ? std::to_string(front_.network.platform().random()) : user);
  }
  group.version = draw(live, lot);
  parts_.tokenizers.find_text(*group.errand, group.version,
                              step_of<TextPointer>(key, &Generations::found_text));
}

void Generations::found_text(const GroupKey& key, Group& group, TextPointer& text) {
  group.text = text;
  parts_.tokenizers.encode(group.errand, text, group.request, parts_.max_context,
                           step_of<Encoded>(key, &Generations::tokenized));
}

void Generations::tokenized(const GroupKey& key, Group& group, Encoded& encoded) {
  // A reset changes the salt. The prefixes under the old one are never found again, and so get evicted.
  if (const uint64_t epoch = gates.of(group.tenant()).cache_epoch; epoch > 0)
    group.request.cache_salt.insert(0, fmt::format("{}/", epoch));
  const auto prepared = std::make_shared<Prepared>(
      prepare(std::move(group.request), std::move(encoded), group.version, group.text, parts_.max_context));
  prepared->account =
      parts_.usage.account(group.tenant(), prepared->request.blend ? "(blend)" : group.version.adapter.name);
  group.first_id = last_first_id_ += kMaxChoices;
  group.open = prepared->request.n;
  lane_of(group.first_id).start(key, group.first_id, prepared, group.course);
}

void Generations::cancel(const GroupKey& key) {
  const auto found = groups_.find(key);
  if (found == groups_.end()) return;
  const Group& group = found->second;
  if (group.open > 0) return lane_of(group.first_id).cancel(group.first_id);
  group.errand->dropped = true;
  parts_.on_drop(*group.errand);
  waiting_.release(group.tenant(), group.waiting);
  groups_.erase(found);
}

void Generations::cancel_all(const std::string& client) {
  for (auto each = groups_.lower_bound({client, 0}); each != groups_.end() && each->first.first == client;)
    cancel((each++)->first);
}

void Generations::count_down(const GroupKey& key, int stopped_waiting, int ended) {
  Group& group = groups_.at(key);
  group.waiting -= stopped_waiting;
  waiting_.release(group.tenant(), stopped_waiting);
  if ((group.open -= ended) == 0) groups_.erase(key);
}

void Generations::keep_used(std::vector<std::string>& contents) const {
  std::set<std::string_view> used;
  for (const auto& [key, group] : groups_) used.insert(group.version.adapter.fingerprint);
  std::erase_if(contents, [&](const std::string& content) { return !used.contains(content); });
}

void Generations::pack_vocabulary(uint64_t request, Callback<wire::Vocabulary> done) {
  const uint64_t first_id = request / kMaxChoices * kMaxChoices;
  const auto group = std::ranges::find_if(
      groups_, [&](const auto& each) { return each.second.open > 0 && each.second.first_id == first_id; });
  if (group == groups_.end()) fail(ErrorKind::unavailable, "the request has ended");
  parts_.tokenizers.pack_vocabulary(group->second.errand, group->second.text, std::move(done));
}

// Steering.

// A copy, since a group that is let through its gate may fail and end at once.
std::vector<GroupKey> Generations::keys_where(const std::function<bool(const Group&)>& chosen) const {
  std::vector<GroupKey> keys;
  for (const auto& [key, group] : groups_) {
    if (group.course != Course::abort && chosen(group)) keys.push_back(key);
  }
  return keys;
}

// An aborted group is still prepared, so that its client gets a start and a finish like any other's.
void Generations::steer(const GroupKey& key, Course course) {
  Group& group = groups_.at(key);
  if (std::exchange(group.course, course) != course && group.open > 0)
    lane_of(group.first_id).steer(group.first_id, course);
  if (std::exchange(group.at_gate, false)) resolve(key, group);
}

void Generations::flow_changed(const wire::Gate& gate) {
  if (closed_) return;
  const auto affected = [&](const Group& group) {
    return group.tenant() == gate.tenant && (!group.at_gate || gate.flow == wire::Flow::open);
  };
  for (const GroupKey& key : keys_where(affected))
    steer(key, gate.flow == wire::Flow::frozen ? Course::freeze : Course::run);
}

void Generations::close() {
  if (std::exchange(closed_, true)) return;
  for (const GroupKey& key : keys_where([](const Group&) { return true; })) steer(key, Course::run);
}

int Generations::abort(const client::Steering& order) {
  const bool pauses = order.action == client::SteeringAction::pause_and_abort;
  if (!pauses && order.action != client::SteeringAction::abort) return 0;
  const std::set<std::string_view> ids(order.ids.begin(), order.ids.end());
  const std::vector<GroupKey> keys = keys_where([&](const Group& group) {
    return group.tenant() == order.tenant && !(pauses && group.at_gate) &&
           (ids.empty() || ids.contains(group.id) || ids.contains(group.handle));
  });
  for (const GroupKey& key : keys) steer(key, Course::abort);
  return static_cast<int>(keys.size());
}

void Generations::obey(const Sender& from, const wire::SetGates& news) {
  for (const wire::Gate& gate : news.gates) gates.merge(gate);
  if (news.order.action != client::SteeringAction::pause_and_wait)
    return front_.network.answer(from, abort(news.order));
  std::vector<Sender>& waiters = pausing_[news.order.tenant];
  if (waiters.size() >= kMaxWaitingPauses)
    fail(ErrorKind::overloaded, "{} pauses of this tenant are waiting already", kMaxWaitingPauses);
  waiters.push_back(from);
  if (waiters.size() == 1) answer_when_idle(news.order.tenant);
}

// Answers those who wait in a pause_and_wait, once the running requests have ended or a later order has come.
void Generations::answer_when_idle(const std::string& tenant) {
  const auto runs = [&](const auto& each) { return each.second.tenant() == tenant && !each.second.at_gate; };
  if (gates.of(tenant).flow == wire::Flow::finishing && std::ranges::any_of(groups_, runs))
    return front_.after(10ms, [this, tenant] { answer_when_idle(tenant); });
  const auto waiters = pausing_.extract(tenant);
  for (const Sender& waiter : waiters.mapped()) front_.network.answer(waiter, 0);
}

}  // namespace troupe
