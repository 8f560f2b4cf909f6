#pragma once

// /health/started, /health/ready and /health/live, for whatever keeps a node in the foreground running.

#include <mutex>

#include "actors/node/node.h"
#include "cluster/config/values.h"
#include "cluster/host/process.h"
#include "cluster/http/transport/server.h"

namespace troupe {

class Probes {
 public:
  // With an address, it serves them there in plain HTTP.
  explicit Probes(const std::optional<Address>& address);

  // False if the request is for another route. It gives what the last look found, and so never waits.
  bool answer(http::Exchange& exchange);

  // Asks a node that has started how it is. Returns the whole cluster's status, if the node is a front.
  std::optional<client::Status> look_at(const Node& node);

 private:
  // Why the probe fails: empty if it passes, and nothing if there is no such probe.
  std::optional<std::string> obstacle(std::string_view path);

  std::mutex mutex_;                   // guards the next three
  std::optional<Deadline> answer_by_;  // the node's next answer; nothing until it has started
  std::string not_ready_;
  bool stopping_ = false;
  std::optional<http::Server> server_;
};

}  // namespace troupe
