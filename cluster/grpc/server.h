#pragma once

#include <memory>

#include "cluster/config/values.h"
#include "cluster/http/front.h"

namespace troupe::rpc {

// Serves Triton's gRPC. Each request goes through the routes of an HTTP front, and so has its keys and
// limits.
class Server {
 public:
  // Listens at once, or throws an Error that says why it can't. It keeps the paths of the certificate and the
  // limits that it began with. `front` must outlive it.
  Server(const Address& address, const http::Options& options, http::Front& front);
  // Ends the calls that are left, so stop the front first.
  ~Server();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::rpc
