#pragma once

// What a cluster is doing. The order of each struct's fields is that of schema/client.capnp.

#include <cstdint>
#include <string>
#include <vector>

namespace troupe::client {

// free + kv + cached + adapter = total
struct PoolStatus {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t kv_bytes = 0;      // of running requests
  uint64_t cached_bytes = 0;  // prefixes that no request uses now
  uint64_t adapter_bytes = 0;
  uint64_t page_bytes = 0;
  uint64_t total_tokens = 0;  // whose KV it could hold
};

struct HeldAdapter {
  std::string fingerprint;
  std::string name;  // under which it was last asked for
  uint64_t bytes = 0;
};

struct WorkerStatus {
  std::string device;
  bool progressing = true;  // false while a step has run for too long, or its group is not formed
  int running = 0;
  int waiting = 0;
  int64_t queued_tokens = 0;
  int max_context = 0;
  int max_running = 0;
  uint64_t weight_bytes = 0;
  PoolStatus pool;
  int adapters_resident = 0;
  std::vector<HeldAdapter> adapters;          // in the pool; only with StatusQuery::adapters
  std::vector<std::string> running_adapters;  // names, of requests that have had a token
  std::vector<std::string> waiting_adapters;
  // Since the worker started:
  uint64_t completed = 0;
  uint64_t steps = 0;
  uint64_t preemptions = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_prompt_tokens = 0;
  uint64_t generated_tokens = 0;
  uint64_t adapter_hits = 0;  // requests that found their adapter in the pool
  uint64_t adapter_misses = 0;
  int most_adapters_in_step = 0;  // the base counts as one

  uint64_t workspace_bytes = 0;
  uint64_t graph_bytes = 0;
  // With tensor parallel. Only shard 0 reports the group's requests and counts. Each other shard uses its
  // pool as shard 0 does.
  std::string group;
  int shard = 0;
  int shards = 1;
  uint64_t bytes_from_leader = 0;  // its parts of adapters; included in its node's bytes_fetched
};

// The adapters in a node's RAM.
struct CacheStatus {
  uint64_t budget_bytes = 0;
  uint64_t used_bytes = 0;
  int adapters_cached = 0;
  std::vector<HeldAdapter> adapters;  // only with StatusQuery::adapters
  // Since the node started: where the adapters that its pools lacked came from.
  uint64_t hits = 0;
  uint64_t peer_fetches = 0;
  uint64_t store_fetches = 0;
  uint64_t failed_fetches = 0;
  uint64_t bytes_fetched = 0;   // received over UCX
  std::string transport;        // of the last transfer, as UCX names it; empty before the first
  uint64_t direct_fetches = 0;  // those of peer_fetches that landed in a pool's pages, with no stop in RAM
};

enum class NodeState { starting, ready, draining, drained, down };

constexpr const char* to_string(NodeState state) {
  constexpr const char* names[] = {"starting", "ready", "draining", "drained", "down"};
  return names[static_cast<int>(state)];
}

struct NodeStatus {
  std::string name;
  std::string host;
  int port = 0;
  int pid = 0;
  NodeState state = NodeState::starting;  // of one that is down, only the above is known
  bool head = false;
  bool front = false;
  int open_requests = 0;  // that came in at this node
  CacheStatus cache;
  std::vector<WorkerStatus> workers;
};

struct StatusQuery {
  bool adapters = true;                   // also list what each pool and cache holds
  std::vector<std::string> fingerprints;  // if any, it lists only those
};

struct Status {
  std::string model;  // the base's name
  std::string version;
  bool head_reachable = false;
  bool healthy = false;           // a ready node has a worker that makes progress
  std::vector<NodeStatus> nodes;  // the head, then the others by name
};

}  // namespace troupe::client
