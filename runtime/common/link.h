#pragma once

#include <memory>
#include <span>
#include <string>

namespace troupe {

// Ordered streams of bytes between a group's leader, shard 0, and each other shard.
// One thread at a time calls it, but any may call abort(). Once it has broken, every call throws an Error
// that gives the first cause and the shard that had it. A wait that outlasts the link's deadline breaks it.
class Link {
 public:
  virtual ~Link() = default;

  virtual void send(int shard, std::span<const std::byte> bytes) = 0;
  virtual void receive(int shard, std::span<std::byte> bytes) = 0;
  // Waits, with no deadline, until the leader has sent something.
  virtual void await_leader() = 0;
  // The other ends learn of it too.
  virtual void abort(const std::string& cause) = 0;
};

// Two, so that an adapter on its way holds up no step.
struct GroupLinks {
  std::shared_ptr<Link> steps;
  std::shared_ptr<Link> packs;
};

}  // namespace troupe
