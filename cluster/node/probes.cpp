#include "cluster/node/probes.h"

#include <algorithm>

namespace troupe {
namespace {

// Long enough for a machine that is only busy, since a restart costs a load of the weights.
constexpr std::chrono::seconds kLongestSilence{30};

// A missing head is no obstacle, since nodes serve on without one.
std::string obstacle_to_serving(const client::NodeStatus& own, const std::optional<client::Status>& cluster) {
  if (own.state != client::NodeState::ready) return std::string("the node is ") + to_string(own.state);
  if (cluster) return cluster->healthy ? "" : "no worker is making progress";
  const auto stalled = std::ranges::find(own.workers, false, &client::WorkerStatus::progressing);
  return stalled == own.workers.end() ? "" : stalled->device + " is making no progress";
}

}  // namespace

Probes::Probes(const std::optional<Address>& address) {
  if (!address) return;
  server_.emplace(http::ServerOptions{.host = address->host, .port = address->port});
  server_->start([this](const std::shared_ptr<http::Exchange>& exchange) {
    if (!answer(*exchange))
      exchange->reply(404, "text/plain",
                      "the routes here are /health/started, /health/ready and /health/live\n");
  });
}

bool Probes::answer(http::Exchange& exchange) {
  const http::RequestHead& head = exchange.head();
  if (!head.target.starts_with("/health/") || (head.method != "GET" && head.method != "HEAD")) return false;
  const auto cause = obstacle(std::string_view(head.target).substr(0, head.target.find('?')));
  if (cause) exchange.reply(cause->empty() ? 200 : 503, "text/plain", cause->empty() ? "" : *cause + "\n");
  return cause.has_value();
}

std::optional<std::string> Probes::obstacle(std::string_view path) {
  const std::lock_guard lock(mutex_);
  stopping_ |= stop_requested();
  const std::string starting = answer_by_ ? "" : "the node is starting";
  const std::string stuck = answer_by_ && has_passed(*answer_by_) ? "the node's actors don't answer" : "";
  if (path == "/health/started") return starting;
  if (path == "/health/live") return stuck;
  if (path != "/health/ready") return std::nullopt;
  if (stopping_) return "the node is stopping";
  return starting.empty() && stuck.empty() ? not_ready_ : starting + stuck;
}

std::optional<client::Status> Probes::look_at(const Node& node) {
  const client::NodeStatus own = node.status();
  std::optional<client::Status> cluster;
  if (own.front) cluster = node.client().status({.adapters = false});
  const std::lock_guard lock(mutex_);
  answer_by_ = from_now(kLongestSilence);
  not_ready_ = obstacle_to_serving(own, cluster);
  return cluster;
}

}  // namespace troupe
