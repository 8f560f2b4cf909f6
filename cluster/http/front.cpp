#include "cluster/http/front.h"

#include <spdlog/spdlog.h>

#include "cluster/http/router.h"
#include "cluster/http/transport/server.h"

namespace troupe::http {

struct Front::State {
  explicit State(Options given)
      : options(std::move(given)),
        memory(std::make_shared<MemoryBudget>(
            std::max(MemoryBudget::kUsualLimit, 4 * options.limits.body_bytes))),
        router(options, memory),
        server({.host = options.host,
                .port = options.port,
                .certificate = options.certificate,
                .private_key = options.private_key,
                .max_connections = options.limits.connections,
                .client_timeout = options.limits.client_timeout,
                .memory = memory}) {}

  const Options options;
  const std::shared_ptr<MemoryBudget> memory;
  Router router;
  Server server;
  std::unique_ptr<Services> services;
};

Front::Front(Options options) {
  check_options(options);
  state_ = std::make_unique<State>(std::move(options));
  if (state_->options.tenants.empty() && !state_->server.loopback_only()) {
    spdlog::warn(
        "{} is open to the network with no API key: anyone who reaches it can generate, and only callers on "
        "this machine can change adapters",
        url());
  }
  state_->server.start([&router = state_->router](const auto& exchange) { router.handle(exchange); });
}

Front::~Front() { stop({}); }

void Front::serve(client::Client client, std::string model_name) {
  state_->services = std::make_unique<Services>(std::move(client), std::move(model_name),
                                                [&server = state_->server] { return server.connections(); });
  state_->router.open(*state_->services);
}

void Front::stop(std::chrono::milliseconds grace) {
  state_->server.stop(grace);
  if (const auto services = std::move(state_->services)) {
    services->figures->detach();
    services->places->detach();
  }
}

std::string Front::url() const {
  const Options& options = state_->options;
  const bool ipv6 = options.host.find(':') != std::string::npos;
  return fmt::format("{}://{}:{}", options.certificate.empty() ? "http" : "https",
                     ipv6 ? fmt::format("[{}]", options.host) : options.host, state_->server.port());
}

}  // namespace troupe::http
