#pragma once

#include <atomic>
#include <thread>

#include "cluster/http/feed.h"
#include "cluster/http/key_ring.h"
#include "cluster/http/metrics.h"
#include "cluster/http/rate_limit.h"
#include "cluster/http/traffic.h"
#include "troupe/client.h"

namespace troupe::http {

// What all calls share.
struct Services {
  Services(client::Client cluster, std::string base, std::shared_ptr<KeyRing> keys,
           std::function<int()> count_connections);
  ~Services();

  const client::Client cluster;
  const std::string base;  // the base model's name
  const std::shared_ptr<KeyRing> keys;
  const std::function<int()> count_connections;
  Metrics metrics{base};
  Traffic traffic;
  RateLimit requests;
  RateLimit tokens;

  const std::shared_ptr<Feed<client::Status>> figures;      // lists no adapters
  const std::shared_ptr<Feed<client::Status>> busy_places;  // only the busy ones
  const std::shared_ptr<Feed<client::Status>> places;
  const std::shared_ptr<Feed<client::Done>> key_renewals;  // ends without a failure
  std::atomic<bool> stopping = false;
  std::atomic<uint64_t> seeds_given = 0;

 private:
  std::jthread key_timer_;
};

}  // namespace troupe::http
