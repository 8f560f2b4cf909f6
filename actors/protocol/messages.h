#pragma once

// Every message that may cross between processes is an Envelope. The to_*.h files have the bodies. Fields and
// alternatives have the names and order of schema/cluster.capnp. "→" gives the answer to a message that is a
// question; any may also be a Failure.
//
// A peer is a process: a node or a client. A content is an adapter's hash.

#include "actors/protocol/to_front.h"
#include "actors/protocol/to_head.h"
#include "actors/protocol/to_node.h"

namespace troupe::wire {

// The first message over a connection. Welcome answers it, and then the link is up.
struct Hello {
  std::string from;
  std::string to;
  int epoch = 0;  // of the latest leader that the sender knows of
};

struct Welcome {};

// The sender has ended the link.
struct Goodbye {
  std::string cause;
};

using Answer = std::variant<Failure, Done, std::string, int, Contents, client::Adapter, client::AdapterPage,
                            client::AdapterHistory, client::ModelInfo, client::Tokenized, client::Status,
                            client::NodeStatus, client::CacheStatus, client::WorkerStatus, Version, Versions,
                            WorkerAddress, Ticket, TileOffer, LoadSize, Releases, client::TenantList,
                            client::Usage, client::AuditTrail, Vocabulary, client::Steered, Gate, Standing>;

using Body = std::variant<Hello, Welcome, Goodbye, Answer, ToClient, ToFront, ToAgent, ToScheduler, ToStore,
                          ToCache, ToWorker, ToAccounts, ToDeputy>;

struct Envelope {
  uint64_t call = 0;  // if not 0, pairs a question with its answer
  Body body;
};

}  // namespace troupe::wire
