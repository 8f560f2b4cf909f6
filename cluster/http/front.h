#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "cluster/http/options.h"

namespace troupe {
class Client;
}

namespace troupe::http {

// Serves the cluster over HTTP, on threads of its own.
class Front {
 public:
  // Listens at once. Throws an Error that names the cause if the port is taken or the certificate is unusable.
  explicit Front(Options options);
  // Stops with no grace.
  ~Front();

  // Until this call every route answers 503. `client` must outlive stop().
  void serve(Client& client);
  // Takes no more requests, lets running ones finish for up to `grace`, then cancels the rest.
  void stop(std::chrono::milliseconds grace);

  // Such as "http://127.0.0.1:8000", with the port that was bound.
  std::string url() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::http
