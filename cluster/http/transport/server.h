#pragma once

#include <filesystem>

#include "cluster/http/transport/exchange.h"
#include "cluster/http/transport/memory_budget.h"

namespace troupe::http {

inline constexpr size_t kMaxHeadBytes = 32 << 10;

struct ServerOptions {
  std::string host = "127.0.0.1";
  uint16_t port = 0;
  std::filesystem::path certificate;  // empty: no TLS
  std::filesystem::path private_key;
  int max_connections = 1024;
  Clock::duration client_timeout = std::chrono::seconds(60);
  size_t max_backlog_bytes = size_t{32} << 20;  // written to a stream and not yet read by its client
  std::shared_ptr<MemoryBudget> memory = std::make_shared<MemoryBudget>();
};

// An asynchronous HTTP/1.1 server on a few threads of its own.
class Server {
 public:
  // Called on the exchange's loop once a request's head has arrived. It must not block.
  using Handler = std::function<void(const std::shared_ptr<Exchange>&)>;

  // Listens, or throws an Error that says why it can't. Connections wait until start().
  explicit Server(const ServerOptions& options);
  ~Server();

  void start(Handler handler);
  // Stops listening, waits up to `grace` for the replies under way, and drops the rest.
  void stop(Clock::duration grace);

  uint16_t port() const;
  bool loopback_only() const;
  int connections() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::http
