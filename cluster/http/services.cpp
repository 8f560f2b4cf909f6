#include "cluster/http/services.h"

#include <condition_variable>

namespace troupe::http {
namespace {

using StatusFeed = Feed<client::Status>;

std::shared_ptr<StatusFeed> feed_status(const client::Client& cluster,
                                        const std::function<client::StatusQuery()>& query) {
  return std::make_shared<StatusFeed>(
      [&cluster, query](client::Callback<client::Status> done) { cluster.status(query(), std::move(done)); });
}

client::StatusQuery query_for_busy(const Traffic& traffic) {
  client::StatusQuery query;
  for (const auto& [name, fingerprint] : traffic.busy_adapters(Clock::now()))
    query.fingerprints.push_back(fingerprint);
  query.adapters = !query.fingerprints.empty();
  return query;
}

void renew_keys(const client::Client& cluster, const std::shared_ptr<KeyRing>& keys,
                const client::Callback<client::Done>& done) {
  cluster.list_tenants(keys->revision(),
                       [keys, done, asked = Clock::now()](client::Result<client::TenantList> list) {
                         list.ok() ? keys->renew(list.value(), asked) : keys->note_failure(Clock::now());
                         done(client::Done{});
                       });
}

}  // namespace

Services::Services(client::Client cluster, std::string base, std::shared_ptr<KeyRing> keys,
                   std::function<int()> count_connections)
    : cluster(std::move(cluster)),
      base(std::move(base)),
      keys(std::move(keys)),
      count_connections(std::move(count_connections)),
      figures(feed_status(this->cluster, [] { return client::StatusQuery{.adapters = false}; })),
      busy_places(feed_status(this->cluster, [this] { return query_for_busy(traffic); })),
      places(feed_status(this->cluster, [] { return client::StatusQuery{.adapters = true}; })),
      key_renewals(std::make_shared<Feed<client::Done>>(
          [this](const auto& done) { renew_keys(this->cluster, this->keys, done); })) {
  // Whatever the traffic, or an idle front would be left with old keys when the head goes away.
  key_timer_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    for (std::condition_variable_any never; !stop.stop_requested();) {
      key_renewals->ask([](const auto&) {});
      never.wait_for(lock, stop, client::kTenantLease / 2, [] { return false; });
    }
  });
}

Services::~Services() {
  key_timer_ = {};
  for (const auto& feed : {figures, busy_places, places}) feed->detach();
  key_renewals->detach();
}

}  // namespace troupe::http
