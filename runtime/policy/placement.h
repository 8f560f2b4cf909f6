#pragma once

#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/policy/cache_map.h"
#include "runtime/policy/clock.h"
#include "runtime/policy/prefixes.h"

namespace troupe {

using WorkerId = uint32_t;  // never reused

struct WorkerCapacity {
  int max_running = 1;
  int64_t pool_tokens = 0;
  int max_context = 0;

  bool covers(const WorkerCapacity& need) const {
    return pool_tokens >= need.pool_tokens && max_context >= need.max_context;
  }
};

struct WorkerLoad {
  int requests = 0;           // running or waiting
  int64_t queued_tokens = 0;  // of prompts not yet computed
};

struct Demand {
  std::string_view adapter;  // empty: the base model
  uint64_t adapter_bytes = 0;
  int tokens = 0;
  std::span<const PrefixMark> prefixes;
  std::span<const NodeId> cached_on;  // the nodes with the adapter in RAM
  std::optional<NodeId> avoid;
  WorkerCapacity least;  // that the request fits in
};

// Chooses the worker on which a request would start soonest: one that has its adapter and its prefix, unless
// that worker's queue costs more than they save. A decision looks at a few workers, however many there are.
class Placement {
 public:
  Placement();

  // It gets no requests until it is opened.
  WorkerId add_worker(NodeId node, WorkerCapacity capacity);
  void remove_worker(WorkerId id);
  void set_open(WorkerId id, bool open);
  void set_max_context(WorkerId id, int tokens) { workers_.at(id).capacity.max_context = tokens; }
  const WorkerCapacity& capacity(WorkerId id) const { return workers_.at(id).capacity; }
  void set_load(WorkerId id, WorkerLoad load);
  void set_resident(WorkerId id, std::string_view adapter, bool resident);

  // Adds the request to the chosen worker's load, until its next report.
  std::optional<WorkerId> place(const Demand& demand, Instant now);

 private:
  struct Worker {
    NodeId node = 0;
    WorkerCapacity capacity;
    WorkerLoad load;
    bool open = false;
    std::unordered_set<uint64_t> resident;
    int64_t tokens_placed = 0;

    bool may_take(const Demand& demand) const {
      return open && node != demand.avoid && capacity.covers(demand.least);
    }
  };

  // Where an adapter or a prefix was last sent. Workers report no prefixes, and adapters only once loaded.
  struct Trace {
    uint64_t key = 0;
    WorkerId worker = 0;
    Instant when;
    int64_t tokens_placed = 0;  // the worker's count at that time
  };

  double queue_cost(const Worker& worker) const;
  double adapter_cost(WorkerId id, const Worker& worker, const Demand& demand, uint64_t adapter,
                      Instant now) const;
  int cached_tokens(WorkerId id, const Worker& worker, const Demand& demand) const;
  const Trace* trace_of(uint64_t key) const;
  std::vector<WorkerId> candidates(const Demand& demand, uint64_t adapter);

  WorkerId last_id_ = 0;
  size_t turn_ = 0;
  std::unordered_map<WorkerId, Worker> workers_;
  std::unordered_map<NodeId, std::vector<WorkerId>> nodes_;
  std::unordered_map<uint64_t, std::vector<WorkerId>> holders_;
  std::set<std::pair<double, WorkerId>> open_by_queue_;
  std::vector<Trace> traces_;  // by key modulo its size: a collision only loses a hint
};

}  // namespace troupe
