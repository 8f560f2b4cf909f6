#pragma once

#include "actors/front/prepared.h"
#include "actors/system/actor.h"

namespace troupe {

class Request;

using GroupKey = std::pair<std::string, uint64_t>;  // a client, and its generation

// What a tenant's steering wants of a request.
enum class Course { run, freeze, abort };

// One of a front's actors that follow requests to their end. A step's tokens come to it as one message and
// leave as one for each client, without passing through the front's own mailbox.
class Lane final : public Actor {
 public:
  // Hears, in the lane, that one of a group's requests has stopped waiting, has ended, or both.
  using Listener = std::function<void(const GroupKey& group, bool stopped_waiting, bool ended)>;

  Lane(Network& network, Listener listener) : Actor(network), listener(std::move(listener)) {}

  // Any thread may call these four. A group's requests have the ids from `first_id` on.
  void start(const GroupKey& group, uint64_t first_id, std::shared_ptr<const Prepared> prepared,
             Course course);
  void steer(uint64_t first_id, Course course);
  void cancel(uint64_t first_id);
  void advance(const std::string& worker, std::vector<wire::Progress> step);

  // For its requests. Throws if the update is too large to send.
  void send(const GroupKey& group, client::Update update);
  void forget(uint64_t id) { ended_.push_back(id); }
  const Listener listener;

 private:
  void peer_lost(const LostPeer& lost) override;
  void end_turn() override;
  void flush();
  void for_group(uint64_t first_id, std::function<void(Request&)> work);

  std::map<uint64_t, std::shared_ptr<Request>> requests_;
  std::vector<uint64_t> ended_;
  std::map<std::string, wire::ToClient> unsent_;  // by client
  size_t unsent_bytes_ = 0;
};

}  // namespace troupe
