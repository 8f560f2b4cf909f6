#pragma once

// A cluster whose nodes share the test's process, and talk over real TLS and UCX connections.

#include <atomic>
#include <catch2/catch.hpp>
#include <map>

#include "actors/node/node.h"
#include "actors/system/network.h"
#include "tests/support/files.h"

namespace troupe::test {

using namespace std::chrono_literals;

inline constexpr auto kPatience = 120s;  // only a failure takes this long

// Of a new authority.
client::Credentials make_credentials(const TempFolder& folder);

std::string adapter_path(const std::string& name);

// The request that PEFT was given with the adapter `reference`, by default the model's namesake.
client::Request reference_request(const std::string& model, const std::string& reference = {});
// Whether these are the tokens and log-probabilities that PEFT gives with the adapter `reference`.
bool matches_reference(const client::Completion& answer, const std::string& reference);
// Runs for long enough to be interrupted.
client::Request long_request(const std::string& model, int n);

void wait_until(const std::function<bool()>& condition);
// What `call` throws.
client::Failure failure_of(const std::function<void()>& call);
// The answer to a question that fails.
client::Failure failure_in(Network& network, const std::string& peer, wire::Body question);

class TestCluster {
 public:
  using Edit = std::function<void(NodeSettings&)>;

  // A head with no worker, and a node with one for each name.
  explicit TestCluster(const std::vector<std::string>& workers = {"a"}, const Edit& edit_head = {});

  NodeSettings settings(const std::string& name) const;
  // Starts "head" or a worker node, and waits until it serves.
  Node& start(const std::string& name, const Edit& edit = {});
  // As a crash would look to the others.
  void kill(const std::string& name) { nodes_.erase(name); }

  // Over TLS.
  client::Client connect(const std::string& front = "head") const;
  void add(const std::vector<std::string>& adapters) const;
  client::NodeStatus status_of(const std::string& name) const;

  const TempFolder folder;
  const client::Credentials credentials;
  std::atomic<int> stops = 0;  // how many nodes have been told to stop
  int head_port = 0;

 private:
  std::map<std::string, std::unique_ptr<Node>> nodes_;
};

}  // namespace troupe::test
