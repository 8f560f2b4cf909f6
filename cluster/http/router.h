#pragma once

#include <atomic>

#include "cluster/http/route.h"

namespace troupe::http {

// Takes a request from its head to its route's handler.
class Router {
 public:
  // Any thread may call it.
  void configure(const Options& options);
  std::shared_ptr<const Options> options() const;
  const std::shared_ptr<Room>& memory() const { return memory_; }
  const std::shared_ptr<KeyRing>& keys() const { return keys_; }

  void open(Services& services) { services_ = &services; }
  void handle(const std::shared_ptr<Exchange>& exchange);

 private:
  void dispatch(Call& call);
  void identify(Call& call, const std::function<void(const KeyRing::Match&)>& next) const;
  void enter(Call& call, const Route& route, const Url& url, const KeyRing::Match& match);
  void read_body(Call& call, const Route& route, const Limits& limits) const;

  const std::shared_ptr<Room> memory_ = std::make_shared<Room>(kUsualMemoryLimit, kSmallBytes);
  // Apart, since one upload may be larger than all else together.
  const std::shared_ptr<Room> uploads_ = std::make_shared<Room>(0, kSmallBytes);
  const std::shared_ptr<KeyRing> keys_ = std::make_shared<KeyRing>();
  mutable std::mutex mutex_;
  std::shared_ptr<const Options> options_;
  std::atomic<Services*> services_ = nullptr;
};

}  // namespace troupe::http
