// Health, metrics, the page and what the page draws.

#include "cluster/http/assets.h"
#include "cluster/http/route.h"

namespace troupe::http {
namespace {

void show_metrics(Call& call, Fields&) {
  Services& services = *call.services;
  // What the front has counted matters most when the cluster can't be asked.
  services.figures->ask(
      call.cluster(), call.on_loop<client::Result<client::Status>>([&call, &services](auto& status) {
        call.exchange().reply(200, "text/plain; version=0.0.4; charset=utf-8",
                              services.metrics.render(status.ok() ? status.value() : client::Status(),
                                                      services.count_connections()));
      }));
}

Json held_json(const Call& call, const std::vector<client::HeldAdapter>& adapters) {
  Json list = Json::array();
  for (const client::HeldAdapter& adapter : adapters) {
    if (!may_use(*call.tenant, adapter.name)) continue;
    list.push_back({{"name", adapter.name}, {"fingerprint", adapter.fingerprint}, {"bytes", adapter.bytes}});
  }
  return list;
}

Json worker_json(const Call& call, const client::WorkerStatus& worker) {
  const client::PoolStatus& pool = worker.pool;
  return {{"device", worker.device},
          {"progressing", worker.progressing},
          {"running", worker.running},
          {"waiting", worker.waiting},
          {"completed", worker.completed},
          {"prompt_tokens", worker.prompt_tokens},
          {"generated_tokens", worker.generated_tokens},
          {"weight_bytes", worker.weight_bytes},
          {"pool",
           {{"total_bytes", pool.total_bytes},
            {"kv_bytes", pool.kv_bytes},
            {"cached_bytes", pool.cached_bytes},
            {"adapter_bytes", pool.adapter_bytes},
            {"free_bytes", pool.free_bytes}}},
          {"adapters_resident", worker.adapters_resident},
          {"adapters", held_json(call, worker.adapters)}};
}

Json node_json(const Call& call, const client::NodeStatus& node) {
  Json workers = Json::array();
  for (const client::WorkerStatus& worker : node.workers) workers.push_back(worker_json(call, worker));
  return {{"name", node.name},
          {"host", node.host},
          {"state", to_string(node.state)},
          {"head", node.head},
          {"front", node.front},
          {"adapter_bytes_fetched", node.cache.bytes_fetched},
          {"host_cache",
           {{"budget_bytes", node.cache.budget_bytes},
            {"used_bytes", node.cache.used_bytes},
            {"adapters", held_json(call, node.cache.adapters)}}},
          {"workers", std::move(workers)}};
}

Json status_json(const Call& call, const client::Status& status) {
  Json nodes = Json::array();
  for (const client::NodeStatus& node : status.nodes) nodes.push_back(node_json(call, node));
  return {{"model", call.services->base},
          {"version", TROUPE_VERSION},
          {"healthy", status.healthy},
          {"nodes", std::move(nodes)}};
}

void show_status(Call& call, Fields&) {
  call.services->places->ask(call.cluster(), call.then<client::Status>([&call](client::Status& status) {
    constexpr size_t kHeldAdapterBytes = 120;
    size_t held = 0;
    for (const client::NodeStatus& node : status.nodes) {
      held += node.cache.adapters.size();
      for (const client::WorkerStatus& worker : node.workers) held += worker.adapters.size();
    }
    call.run_sized(held * kHeldAdapterBytes,
                   [&call, status = std::move(status)] { call.reply(status_json(call, status)); });
  }));
}

void send_asset(Call& call, std::string_view name, std::string_view content_type) {
  call.exchange().add_header("Cache-Control", "no-cache");
  call.exchange().add_header("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'");
  call.exchange().reply(200, content_type, std::string(asset(name)));
}

void show_page(Call& call, Fields&) { send_asset(call, "index.html", "text/html; charset=utf-8"); }
void show_openapi(Call& call, Fields&) { send_asset(call, "openapi.json", kJsonType); }

void show_asset(Call& call, Fields&) {
  const std::string& name = call.path.at("file");
  for (const auto& [ending, type] : {std::pair{".css", "text/css; charset=utf-8"},
                                     {".js", "text/javascript; charset=utf-8"},
                                     {".svg", "image/svg+xml"}}) {
    if (name.ends_with(ending) && !asset(name).empty()) return send_asset(call, name, type);
  }
  throw Problem(404, "the page has no such file");
}

}  // namespace

void check_health(Call& call, Fields&) {
  call.services->figures->ask(call.cluster(), call.then<client::Status>([&call](client::Status& status) {
    if (!status.healthy) throw Problem(503, "no worker is making progress");
    call.exchange().reply(200, "text/plain", "");
  }));
}

std::vector<Route> monitoring_routes() {
  return {{"GET", "/health", Access::open, check_health, openai_error},
          {"GET", "/metrics", Access::open, show_metrics, openai_error},
          {"GET", "/v1/status", Access::read, show_status, openai_error},
          {"GET", "/openapi.json", Access::open, show_openapi, openai_error},
          {"GET", "/", Access::open, show_page, openai_error},
          {"GET", "/assets/{file}", Access::open, show_asset, openai_error}};
}

}  // namespace troupe::http
