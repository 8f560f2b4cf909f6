#pragma once

#include "actors/system/actor.h"
#include "runtime/engine/engine_thread.h"
#include "runtime/transfer/ucx_link.h"

namespace troupe {

// One shard's part in forming its tensor-parallel group, and in forming it again after it has broken. Part of
// the shard's worker actor, in which its callbacks run.
class ShardGroup {
 public:
  struct Listener {
    // Only at the leader.
    std::function<void(std::unique_ptr<Engine>)> formed;
    // Gives up the leader's engine, if it has one, to be destroyed.
    std::function<std::shared_ptr<EngineThread>()> broken;
    // Only a new process can help.
    std::function<void(const std::string& cause)> hopeless;
  };

  ShardGroup(const Actor& owner, std::shared_ptr<ModelShard> device, std::string name, int slot,
             LinkOptions options, Listener listener);
  ~ShardGroup();

  bool formed() const { return session_ && session_->formed && !session_->broken_at; }
  // Of a follower, while the group is formed.
  std::optional<wire::WorkerAddress> leader() const;

  void set_members(const wire::Membership& membership);
  // The leader invites the others once all are members.
  void tick();
  void accept(const Sender& leader, const wire::Invite& invitation);
  void peer_lost(const LostPeer& lost);
  void break_up(const std::string& cause);

 private:
  // From the making of the links until nothing uses them.
  struct Session {
    GroupLinks links;
    std::map<int, wire::WorkerAddress> others;  // by shard: those that it has links to
    bool formed = false;
    std::optional<Instant> broken_at;
  };

  void invite(const std::map<int, wire::WorkerAddress>& followers);
  void ask_followers(const std::shared_ptr<Session>& session, const wire::Invite& invitation);
  void lead(const std::shared_ptr<Session>& session);
  void follow_leader(const std::shared_ptr<Session>& session);
  void check_device();
  bool is_live(const std::shared_ptr<Session>& session) const {
    return session == session_ && !session->broken_at;
  }

  const Actor& owner_;
  std::shared_ptr<ModelShard> device_;
  const kernels::Shard shard_;
  const std::string name_;
  const int slot_;
  const LinkOptions options_;
  const Listener listener_;

  std::map<std::string, std::map<int, wire::WorkerAddress>> followers_;  // by member, and by shard
  bool linking_ = false;
  std::shared_ptr<Session> session_;
  std::string last_cause_;
  int failed_starts_ = 0;

  // runner_ blocks for as long as the group forms or this shard follows. breaker_ ends that wait.
  const std::unique_ptr<Threads> runner_ = owner_.start_threads(1);
  const std::unique_ptr<Threads> breaker_ = owner_.start_threads(1);
};

}  // namespace troupe
