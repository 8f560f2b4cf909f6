// Health, metrics, the page and what the page draws.

#include "cluster/http/assets.h"
#include "cluster/http/route.h"
#include "cluster/http/status_document.h"

namespace troupe::http {
namespace {

void show_metrics(Call& call, Fields&) {
  Services& services = *call.services;
  // What the front has counted matters most when the cluster can't be asked.
  services.busy_places->ask(call.on_loop<client::Result<client::Status>>([&call, &services](auto& status) {
    call.exchange().reply(
        200, "text/plain; version=0.0.4; charset=utf-8",
        services.metrics.render(status.ok() ? status.value() : client::Status(), services.count_connections(),
                                services.traffic.busy_adapters(Clock::now())));
  }));
}

void show_traffic(Call& call, Fields& fields) {
  fields.refuse_unknown();
  call.run_sized(Traffic::kMaxCalls, [&call] {
    const auto only = oversees_all(*call.tenant) ? std::nullopt : std::optional(call.tenant->name);
    call.reply(call.services->traffic.report(only, Clock::now()));
  });
}

void show_status(Call& call, Fields&) {
  call.services->places->ask(call.then<client::Status>([&call](client::Status& status) {
    constexpr size_t kHeldAdapterBytes = 120;
    size_t held = 0;
    for (const client::NodeStatus& node : status.nodes) {
      held += node.cache.adapters.size();
      for (const client::WorkerStatus& worker : node.workers) held += worker.adapters.size();
    }
    call.run_sized(held * kHeldAdapterBytes,
                   [&call, status = std::move(status)] { call.reply(status_json(status, *call.tenant)); });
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
  if (call.services->stopping) throw Problem(503, "this front is stopping");
  call.services->figures->ask(call.then<client::Status>([&call](client::Status& status) {
    if (!status.healthy) throw Problem(503, "no worker is making progress");
    call.exchange().reply(200, "text/plain", "");
  }));
}

std::vector<Route> monitoring_routes() {
  return {{"GET", "/health", Access::open, check_health, openai_error},
          {"GET", "/metrics", Access::open, show_metrics, openai_error},
          {"GET", "/v1/status", Access::read, show_status, openai_error},
          {"GET", "/v1/traffic", Access::read, show_traffic, openai_error},
          {"GET", "/openapi.json", Access::open, show_openapi, openai_error},
          {"GET", "/", Access::open, show_page, openai_error},
          {"GET", "/assets/{file}", Access::open, show_asset, openai_error}};
}

}  // namespace troupe::http
