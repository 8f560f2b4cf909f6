#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "cluster/http/options.h"
#include "cluster/http/transport/local.h"
#include "troupe/client.h"

namespace troupe::http {

class Exchange;

// Serves the cluster over HTTP, on threads of its own.
class Front {
 public:
  // Sees each request before the routes do, and returns whether it has answered. It must not block.
  using Interceptor = std::function<bool(Exchange&)>;

  // Listens at once. Throws an Error that names the cause if the port is taken or the certificate is
  // unusable.
  explicit Front(const Options& options, Interceptor intercept = {});
  // Stops with no grace.
  ~Front();

  // Call it once. Until then every route answers 503. `model_name` is the base's name in requests.
  void serve(client::Client client, std::string model_name);
  // Until the head has told it the stored keys, a request needs the head.
  bool knows_keys() const;
  // All but the host and the port, for later connections and requests. If it throws, nothing has changed.
  void configure(const Options& options);

  // Any thread may call it. Returns what cancels the request.
  Task submit(LocalRequest request);

  // Goes on serving until the running requests have ended, and then answers 503 until the later ones have.
  // Those that are left after `grace` end with an error.
  void stop(std::chrono::milliseconds grace);

  // Such as "http://127.0.0.1:8000", with the port that was bound.
  std::string url() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::http
