#include "runtime/policy/placement.h"

#include <algorithm>

namespace troupe {
namespace {

// The unit of cost is the time of one token of prefill, which makes costs much the same on any device.
// The rates assume 25,000 tokens/s, 25 GB/s over PCIe and 3 GB/s over the network.
constexpr double kCostPerRequest = 32;      // in the batch
constexpr double kCostPerTurnedAway = 512;  // beyond a full batch: the new one waits for a request to end
constexpr double kCopyCost = 32;            // from the node's RAM to the pool
constexpr double kCopyBytesPerToken = 1e6;
constexpr double kFetchCost = 160;  // from another node
constexpr double kFetchBytesPerToken = 120e3;

constexpr size_t kTraces = 1 << 16;
constexpr size_t kSampledHolders = 12;
constexpr Seconds kArrivalTime{5};  // an adapter counts as on its way to a worker for this long

uint64_t key_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

}  // namespace

Placement::Placement() : traces_(kTraces) {}

WorkerId Placement::add_worker(NodeId node, WorkerCapacity capacity) {
  workers_[++last_id_] = {node, capacity};
  nodes_[node].push_back(last_id_);
  return last_id_;
}

void Placement::remove_worker(WorkerId id) {
  set_open(id, false);
  const auto remove_from = [id](auto& lists, auto key) {
    std::erase(lists[key], id);
    if (lists[key].empty()) lists.erase(key);
  };
  const auto worker = workers_.extract(id);
  for (const uint64_t adapter : worker.mapped().resident) remove_from(holders_, adapter);
  remove_from(nodes_, worker.mapped().node);
}

void Placement::set_open(WorkerId id, bool open) {
  Worker& worker = workers_.at(id);
  worker.open = open;
  open_by_queue_.erase({queue_cost(worker), id});
  if (open) open_by_queue_.emplace(queue_cost(worker), id);
}

void Placement::set_load(WorkerId id, WorkerLoad load) {
  Worker& worker = workers_.at(id);
  open_by_queue_.erase({queue_cost(worker), id});
  worker.load = load;
  if (worker.open) open_by_queue_.emplace(queue_cost(worker), id);
}

void Placement::set_resident(WorkerId id, std::string_view adapter, bool resident) {
  const uint64_t key = key_of(adapter);
  auto& own = workers_.at(id).resident;
  if (resident) {
    if (own.insert(key).second) holders_[key].push_back(id);
    return;
  }
  if (const Trace* trace = trace_of(key); trace && trace->worker == id) traces_[key % kTraces] = {};
  if (own.erase(key) == 0) return;
  std::erase(holders_[key], id);
  if (holders_[key].empty()) holders_.erase(key);
}

double Placement::queue_cost(const Worker& worker) const {
  const int turned_away = std::max(0, worker.load.requests + 1 - worker.capacity.max_running);
  return worker.load.queued_tokens + kCostPerRequest * worker.load.requests +
         kCostPerTurnedAway * turned_away;
}

const Placement::Trace* Placement::trace_of(uint64_t key) const {
  const Trace& trace = traces_[key % kTraces];
  return trace.key == key ? &trace : nullptr;
}

double Placement::adapter_cost(WorkerId id, const Worker& worker, const Demand& demand, uint64_t adapter,
                               Instant now) const {
  if (demand.adapter.empty() || worker.resident.contains(adapter)) return 0;
  const Trace* sent = trace_of(adapter);
  if (sent && sent->worker == id && now - sent->when < kArrivalTime) return 0;
  const double copy = kCopyCost + demand.adapter_bytes / kCopyBytesPerToken;
  if (std::ranges::find(demand.cached_on, worker.node) != demand.cached_on.end()) return copy;
  return copy + kFetchCost + demand.adapter_bytes / kFetchBytesPerToken;
}

int Placement::cached_tokens(WorkerId id, const Worker& worker, const Demand& demand) const {
  int cached = 0;
  for (const PrefixMark& prefix : demand.prefixes) {
    const Trace* trace = trace_of(prefix.hash);
    // The prefix is taken to be evicted once the worker has had a pool's worth of later tokens.
    if (trace && trace->worker == id &&
        worker.tokens_placed - trace->tokens_placed < worker.capacity.pool_tokens) {
      cached = prefix.tokens;
    }
  }
  return std::clamp(cached, 0, std::max(0, demand.tokens));
}

std::vector<WorkerId> Placement::candidates(const Demand& demand, uint64_t adapter) {
  std::vector<WorkerId> found;
  // A few of a long list, different ones each time.
  const auto sample = [&](auto list, auto take) {
    for (size_t i = 0; i < std::min(list.size(), kSampledHolders); ++i) take(list[(turn_ + i) % list.size()]);
  };
  turn_ += kSampledHolders;

  if (const auto holders = holders_.find(adapter); holders != holders_.end()) {
    sample(std::span(holders->second), [&](WorkerId id) { found.push_back(id); });
  }
  sample(demand.cached_on, [&](NodeId node) {
    const auto workers = nodes_.find(node);
    if (workers != nodes_.end()) found.insert(found.end(), workers->second.begin(), workers->second.end());
  });
  if (const Trace* trace = trace_of(adapter)) found.push_back(trace->worker);
  for (const PrefixMark& prefix : demand.prefixes) {
    if (const Trace* trace = trace_of(prefix.hash)) found.push_back(trace->worker);
  }

  // Of equally idle workers, the one with the fewest adapters, so that new ones spread over the pools.
  const Worker* idlest = nullptr;
  size_t seen = 0;
  for (const auto& [cost, id] : open_by_queue_) {
    const Worker& worker = workers_.at(id);
    if (!worker.may_take(demand)) continue;
    if (idlest && (cost > queue_cost(*idlest) || ++seen == kSampledHolders)) break;
    if (idlest && worker.resident.size() >= idlest->resident.size()) continue;
    if (idlest) found.pop_back();
    idlest = &worker;
    found.push_back(id);
  }
  return found;
}

std::optional<WorkerId> Placement::place(const Demand& demand, Instant now) {
  const uint64_t adapter = key_of(demand.adapter);
  std::optional<WorkerId> best;
  double least = 0;
  for (const WorkerId id : candidates(demand, adapter)) {
    const auto found = workers_.find(id);
    if (found == workers_.end() || !found->second.may_take(demand)) continue;
    const Worker& worker = found->second;
    const double cost = queue_cost(worker) + adapter_cost(id, worker, demand, adapter, now) -
                        cached_tokens(id, worker, demand);
    if (best && cost >= least) continue;
    best = id;
    least = cost;
  }
  if (!best) return std::nullopt;

  Worker& worker = workers_.at(*best);
  const int uncached = demand.tokens - cached_tokens(*best, worker, demand);
  worker.tokens_placed += uncached;
  set_load(*best, {worker.load.requests + 1, worker.load.queued_tokens + uncached});
  const auto leave_trace = [&](uint64_t key) {
    traces_[key % kTraces] = {key, *best, now, worker.tokens_placed};
  };
  if (!demand.adapter.empty()) leave_trace(adapter);
  for (const PrefixMark& prefix : demand.prefixes) leave_trace(prefix.hash);
  return best;
}

}  // namespace troupe
