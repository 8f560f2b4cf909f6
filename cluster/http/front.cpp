#include "cluster/http/front.h"

#include <spdlog/spdlog.h>

#include "cluster/http/router.h"
#include "cluster/http/transport/server.h"

namespace troupe::http {
namespace {

ServerOptions server_options(const Options& options, std::shared_ptr<Room> memory) {
  return {.host = options.host,
          .port = options.port,
          .certificate = options.certificate,
          .private_key = options.private_key,
          .max_connections = options.limits.connections,
          .client_timeout = options.limits.client_timeout,
          .memory = std::move(memory)};
}

}  // namespace

struct Front::State {
  explicit State(const Options& options) : server(server_options(options, router.memory())) {
    router.configure(options);
  }

  Router router;
  Server server;
  std::unique_ptr<Services> services;
};

Front::Front(const Options& options, Interceptor intercept) {
  check_options(options);
  state_ = std::make_unique<State>(options);
  if (options.tenants.empty() && !state_->server.loopback_only()) {
    spdlog::warn(
        "{} is open to the network with no API key, unless tenants are stored: anyone who reaches it can "
        "generate, and only callers on "
        "this machine can change adapters",
        url());
  }
  state_->server.start([&router = state_->router, intercept = std::move(intercept)](const auto& exchange) {
    if (!intercept || !intercept(*exchange)) router.handle(exchange);
  });
}

Front::~Front() { stop({}); }

void Front::serve(client::Client client, std::string model_name) {
  if (state_->router.options()->generation_config != "auto") {
    client.model_info({}, [](client::Result<client::ModelInfo> info) {
      if (!info.ok() || info.value().generation_config == "{}") return;
      spdlog::info(
          "the model's generation_config.json has {}, which is passed over; `generation_config: auto` makes "
          "it the default",
          info.value().generation_config);
    });
  }
  state_->services =
      std::make_unique<Services>(std::move(client), std::move(model_name), state_->router.keys(),
                                 [&server = state_->server] { return server.connections(); });
  state_->router.open(*state_->services);
}

bool Front::knows_keys() const { return state_->router.keys()->revision() != 0; }

void Front::configure(const Options& options) {
  check_options(options);
  state_->server.configure(server_options(options, state_->router.memory()));
  state_->router.configure(options);
}

Task Front::submit(LocalRequest request) { return state_->server.submit(std::move(request)); }

void Front::stop(std::chrono::milliseconds grace) {
  if (state_->services) state_->services->stopping = true;
  state_->server.stop(grace);
  state_->services.reset();
}

std::string Front::url() const {
  const auto options = state_->router.options();
  const bool ipv6 = options->host.find(':') != std::string::npos;
  return fmt::format("{}://{}:{}", options->certificate.empty() ? "http" : "https",
                     ipv6 ? fmt::format("[{}]", options->host) : options->host, state_->server.port());
}

}  // namespace troupe::http
