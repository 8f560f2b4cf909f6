#pragma once

#include "actors/head/head.h"
#include "runtime/etcd/etcd.h"

namespace troupe {

struct DeputySettings {
  HeadParts head;
  std::shared_ptr<etcd::Client> etcd;
  std::function<std::unique_ptr<Platform>()> start_platform;
  client::Address node_address;
  int head_port = 0;
  client::Address head_address;                    // as the other nodes know that port
  bool first = false;                              // it brings its store to an etcd that has none
  int64_t log_bytes = 0;                           // between snapshots; 0: as many as a snapshot has
  std::function<void(const Failure&)> on_refusal;  // hears that its store differs from etcd's catalogue
};

// On a node that may lead. It keeps the node's store equal to the leader's, and stands for election. While it
// has the term, it runs the head.
class Deputy : public Recipient<wire::ToDeputy> {
 public:
  using Recipient::Recipient;

  // Any thread may call these two. Call begin() once the node takes messages.
  virtual void begin() = 0;
  virtual bool leads() const = 0;
};

// Catches up first, if etcd answers. Throws a conflict if the store differs from etcd's catalogue.
std::unique_ptr<Deputy> start_deputy(Network& network, DeputySettings settings);

}  // namespace troupe
