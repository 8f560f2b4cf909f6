#include "cluster/http/status_document.h"

#include "actors/tenancy/rights.h"
#include "cluster/http/gate.h"

namespace troupe::http {
namespace {

Json held_json(const std::vector<client::HeldAdapter>& adapters, const Tenant& reader) {
  Json list = Json::array();
  for (const client::HeldAdapter& held : adapters) {
    if (any_pattern_admits(reader.adapters, held.name))
      list.push_back({{"name", held.name}, {"fingerprint", held.fingerprint}, {"bytes", held.bytes}});
  }
  return list;
}

Json worker_json(const client::WorkerStatus& worker, const Tenant& reader) {
  const client::PoolStatus& pool = worker.pool;
  return {{"device", worker.device},
          {"group", worker.group},
          {"shard", worker.shard},
          {"shards", worker.shards},
          {"progressing", worker.progressing},
          {"running", worker.running},
          {"waiting", worker.waiting},
          {"completed", worker.completed},
          {"steps", worker.steps},
          {"preemptions", worker.preemptions},
          {"prompt_tokens", worker.prompt_tokens},
          {"cached_prompt_tokens", worker.cached_prompt_tokens},
          {"generated_tokens", worker.generated_tokens},
          {"adapter_hits", worker.adapter_hits},
          {"adapter_misses", worker.adapter_misses},
          {"most_adapters_in_step", worker.most_adapters_in_step},
          {"max_context", worker.max_context},
          {"max_running", worker.max_running},
          {"weight_bytes", worker.weight_bytes},
          {"workspace_bytes", worker.workspace_bytes},
          {"graph_bytes", worker.graph_bytes},
          {"pool",
           {{"total_bytes", pool.total_bytes},
            {"free_bytes", pool.free_bytes},
            {"kv_bytes", pool.kv_bytes},
            {"cached_bytes", pool.cached_bytes},
            {"adapter_bytes", pool.adapter_bytes},
            {"page_bytes", pool.page_bytes}}},
          {"adapters_resident", worker.adapters_resident},
          {"adapters", held_json(worker.adapters, reader)}};
}

Json node_json(const client::NodeStatus& node, const Tenant& reader) {
  const client::CacheStatus& cache = node.cache;
  Json workers = Json::array();
  for (const auto& worker : node.workers) workers.push_back(worker_json(worker, reader));
  const bool operates = oversees_all(reader);
  return {{"name", node.name},
          {"host", node.host},
          {"port", operates ? Json(node.port) : Json()},
          {"pid", operates ? Json(node.pid) : Json()},
          {"state", to_string(node.state)},
          {"head", node.head},
          {"front", node.front},
          {"open_requests", node.open_requests},
          {"adapter_bytes_fetched", cache.bytes_fetched},
          {"transport", cache.transport},
          {"host_cache",
           {{"total_bytes", cache.budget_bytes},
            {"budget_bytes", cache.budget_bytes},
            {"used_bytes", cache.used_bytes},
            {"hits", cache.hits},
            {"peer_fetches", cache.peer_fetches},
            {"direct_fetches", cache.direct_fetches},
            {"store_fetches", cache.store_fetches},
            {"failed_fetches", cache.failed_fetches},
            {"adapters", held_json(cache.adapters, reader)}}},
          {"workers", std::move(workers)}};
}

}  // namespace

Json status_json(const client::Status& status, const Tenant& reader) {
  Json nodes = Json::array();
  for (const client::NodeStatus& node : status.nodes) nodes.push_back(node_json(node, reader));
  return {{"model", status.model},
          {"version", status.version},
          {"healthy", status.healthy},
          {"head_reachable", status.head_reachable},
          {"nodes", std::move(nodes)}};
}

}  // namespace troupe::http
