#pragma once

#include <atomic>

#include "cluster/http/route.h"

namespace troupe::http {

// Takes a request from its head to its route's handler.
class Router {
 public:
  Router(const Options& options, std::shared_ptr<MemoryBudget> memory)
      : limits_(options.limits), memory_(std::move(memory)), gate_(options) {}

  void open(Services& services) { services_ = &services; }
  void handle(const std::shared_ptr<Exchange>& exchange);

 private:
  void dispatch(Call& call);
  void admit(Call& call, Access access);
  void read_body(Call& call, const Route& route) const;

  const Limits limits_;
  const std::shared_ptr<MemoryBudget> memory_;
  Gate gate_;
  std::atomic<Services*> services_ = nullptr;
};

}  // namespace troupe::http
