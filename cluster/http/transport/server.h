#pragma once

#include <filesystem>

#include "cluster/http/transport/local.h"
#include "cluster/http/transport/room.h"

namespace troupe::http {

inline constexpr size_t kMaxHeadBytes = 32 << 10;

struct ServerOptions {
  std::string host = "127.0.0.1";  // empty: it takes only local requests
  uint16_t port = 0;
  std::filesystem::path certificate;  // empty: no TLS
  std::filesystem::path private_key;
  int max_connections = 1024;
  Clock::duration client_timeout = std::chrono::seconds(60);
  size_t max_backlog_bytes = size_t{32} << 20;  // written to a stream and not yet read by its client
  std::shared_ptr<Room> memory = std::make_shared<Room>(kUsualMemoryLimit, kSmallBytes);
};

// Throws an Error unless a server could use these PEM files.
void check_certificate(const std::filesystem::path& certificate, const std::filesystem::path& private_key);

// An asynchronous HTTP/1.1 server on a few threads of its own.
class Server {
 public:
  // Called on the exchange's loop once a request's head has arrived. It must not block.
  using Handler = std::function<void(const std::shared_ptr<Exchange>&)>;

  // Listens, or throws an Error that says why it can't. Connections wait until start().
  explicit Server(const ServerOptions& options);
  ~Server();

  void start(Handler handler);
  // Any thread may call it, after start(). Returns what cancels the request.
  Task submit(LocalRequest request);
  // All but the host and the port, for later connections. It reads the certificate again. If it throws,
  // nothing has changed.
  void configure(const ServerOptions& options);
  // Serves until the replies under way have ended, then answers 503 until the later ones have. What is left
  // after `grace` is cut.
  void stop(Clock::duration grace);

  uint16_t port() const;
  bool loopback_only() const;
  int connections() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::http
