#include "actors/worker/shard_group.h"

namespace troupe {
namespace {

// If the engine fails to start so often in a row, though every shard has accepted, a device is at fault.
constexpr int kMostFailedStarts = 10;

}  // namespace

ShardGroup::ShardGroup(const Actor& owner, std::shared_ptr<ModelShard> device, std::string name, int slot,
                       LinkOptions options, Listener listener)
    : owner_(owner),
      device_(std::move(device)),
      shard_(device_->options().shard),
      name_(std::move(name)),
      slot_(slot),
      options_(std::move(options)),
      listener_(std::move(listener)) {}

ShardGroup::~ShardGroup() {
  if (session_) break_group(*device_, session_->links, "its node is stopping");
}

std::optional<wire::WorkerAddress> ShardGroup::leader() const {
  if (shard_.index == 0 || !formed()) return std::nullopt;
  return session_->others.at(0);
}

void ShardGroup::set_members(const wire::Membership& membership) {
  for (const auto& [name, member] : membership.changes) {
    followers_.erase(name);
    if (!member || member->state > wire::NodeState::ready) continue;
    for (int slot = 0; slot < std::ssize(member->workers); ++slot) {
      const wire::WorkerCard& card = member->workers[slot];
      if (card.group == name_ && card.shards == shard_.count && card.shard > 0)
        followers_[name][card.shard] = {member->peer, slot};
    }
  }
}

void ShardGroup::tick() {
  if (session_ && session_->broken_at && owner_.now() - *session_->broken_at > options_.patience)
    listener_.hopeless(fmt::format("shard {} of group {} hangs", shard_.index, name_));
  if (shard_.index > 0 || session_ || linking_) return;
  std::map<int, wire::WorkerAddress> followers;
  for (const auto& [name, shards] : followers_) followers.insert(shards.begin(), shards.end());
  if (std::ssize(followers) == shard_.count - 1) invite(followers);
}

void ShardGroup::invite(const std::map<int, wire::WorkerAddress>& followers) {
  using Ends = std::pair<LeaderLink, LeaderLink>;
  linking_ = true;
  const auto listen = [this] {
    return Ends(listen_for_followers(options_, shard_.count), listen_for_followers(options_, shard_.count));
  };
  owner_.offload<Ends>(*runner_, listen, [this, followers](Result<Ends> ends) {
    linking_ = false;
    if (!ends.ok()) return listener_.hopeless(ends.failure().message);
    const auto& [steps, packs] = ends.value();
    session_ = std::make_shared<Session>(Session{{steps.link, packs.link}, followers});
    ask_followers(session_, {slot_, steps.invitation, packs.invitation});
  });
}

void ShardGroup::ask_followers(const std::shared_ptr<Session>& session, const wire::Invite& invitation) {
  const auto missing = std::make_shared<size_t>(session->others.size());
  for (const auto& [shard, follower] : session->others) {
    const auto answered = [this, session, missing, index = shard](const Result<Done>& accepted) {
      if (!is_live(session)) return;
      if (!accepted.ok()) return break_up(fmt::format("shard {}: {}", index, accepted.failure().message));
      if (--*missing == 0) lead(session);
    };
    owner_.ask<Done>(follower.peer, wire::ToWorker{follower.slot, invitation}, 30s, answered);
  }
}

void ShardGroup::lead(const std::shared_ptr<Session>& session) {
  using Made = std::shared_ptr<std::unique_ptr<Engine>>;  // a task must be copyable
  const auto make = [this, links = session->links] {
    return std::make_shared<std::unique_ptr<Engine>>(std::make_unique<Engine>(device_, links));
  };
  owner_.offload<Made>(*runner_, make, [this, session](Result<Made> engine) {
    if (!is_live(session)) return;
    if (!engine.ok()) {
      if (++failed_starts_ == kMostFailedStarts) listener_.hopeless(engine.failure().message);
      return break_up(engine.failure().message);
    }
    spdlog::info("group {} has formed, of {} shards", name_, shard_.count);
    session->formed = true;
    failed_starts_ = 0;
    last_cause_.clear();
    listener_.formed(std::move(*engine.value()));
  });
}

void ShardGroup::accept(const Sender& leader, const wire::Invite& invitation) {
  if (shard_.index == 0) refuse("it leads group {} itself", name_);
  if (session_ || linking_) {
    break_up("its leader has begun again");
    fail(ErrorKind::unavailable, "it is still leaving the group");
  }
  linking_ = true;
  const auto connect = [this, invitation] {
    return GroupLinks{connect_to_leader(options_, invitation.steps, shard_.index),
                      connect_to_leader(options_, invitation.packs, shard_.index)};
  };
  owner_.offload<
      GroupLinks>(*runner_, connect, [this, leader, slot = invitation.slot](Result<GroupLinks> links) {
    linking_ = false;
    if (!links.ok()) return owner_.network.answer(leader, links.failure());
    if (!owner_.network.connected(leader.peer)) return;
    const auto session = session_ = std::make_shared<Session>(Session{links.value(), {}, /*formed=*/true});
    session->others[0] = {leader.peer, slot};
    last_cause_.clear();
    owner_.network.answer(leader, Done{});
    follow_leader(session);
  });
}

void ShardGroup::follow_leader(const std::shared_ptr<Session>& session) {
  const auto run = [this, session]() -> Done { follow(*device_, session->links); };
  owner_.offload<Done>(*runner_, run, [this, session](const Result<Done>& end) {
    if (is_live(session)) break_up(end.failure().message);
  });
}

void ShardGroup::peer_lost(const LostPeer& lost) {
  if (!session_) return;
  for (const auto& [shard, other] : session_->others) {
    if (other.peer == lost.peer) return break_up(fmt::format("shard {} is gone: {}", shard, lost.cause));
  }
}

void ShardGroup::break_up(const std::string& cause) {
  if (!session_ || session_->broken_at) return;
  session_->broken_at = owner_.now();
  if (cause != std::exchange(last_cause_, cause))
    spdlog::warn("group {} broke, as shard {} saw it: {}", name_, shard_.index, cause);
  breaker_->post([this, cause, links = session_->links, engine = listener_.broken()]() mutable {
    break_group(*device_, links, cause);
    engine.reset();
    check_device();  // it queues on runner_, and so runs once the blocked work has ended
  });
}

// After a kernel's fault, every call of CUDA fails until the process ends. So any call will do as a test.
void ShardGroup::check_device() {
  const auto ask = [this] { return device_->backend().memory(); };
  owner_.offload<kernels::MemoryInfo>(*runner_, ask, [this](const Result<kernels::MemoryInfo>& usable) {
    if (usable.ok()) return session_.reset();
    listener_.hopeless(fmt::format("{} is lost: {}", device_->options().device, usable.failure().message));
  });
}

}  // namespace troupe
