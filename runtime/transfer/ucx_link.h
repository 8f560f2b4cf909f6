#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/common/link.h"
#include "runtime/transfer/ticket.h"

namespace troupe {

struct LinkOptions {
  std::string host = "127.0.0.1";              // this node's; only its interface, and RDMA devices, are used
  std::chrono::milliseconds patience{300000};  // the deadline of each wait, also for a follower to connect
};

struct LeaderLink {
  std::shared_ptr<Link> link;
  Ticket invitation;  // good once for each follower; like any ticket, it must travel over TLS
};

// Neither waits for the other end. Each link has a UCX worker of its own, which its caller's thread drives.
LeaderLink listen_for_followers(const LinkOptions& options, int shards);
std::shared_ptr<Link> connect_to_leader(const LinkOptions& options, const Ticket& invitation, int shard);

}  // namespace troupe
