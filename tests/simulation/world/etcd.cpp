#include "tests/simulation/world/etcd.h"

#include "runtime/common/error.h"

namespace troupe::simulation {

class SimulatedEtcd::Link final : public etcd::Client {
 public:
  Link(SimulatedEtcd& server, ProcessRef process)
      : server_(server), world_(server.world_), process_(std::move(process)) {}

  std::vector<etcd::Entry> read(const etcd::Span& span, int limit) override {
    reach();
    std::vector<etcd::Entry> found;
    for (auto each = server_.entries.lower_bound(span.from);
         each != server_.entries.end() && each->first < span.to; ++each) {
      found.push_back(each->second);
      if (std::ssize(found) == limit) break;
    }
    return found;
  }

  bool change(const etcd::Change& change) override {
    reach();
    if (!falters() || world_.one_in(2)) return server_.apply(change);
    const int kind = world_.between(0, 2);
    if (kind == 0) {
      world_.after(world_.up_to(5s), [&server = server_, change] {
        server.end_old_leases();
        server.apply(change);
      });
    } else {
      server_.apply(change);
    }
    if (kind == 2) return server_.apply(change);  // the next member is asked the same
    fail(ErrorKind::unavailable, "it timed out");
  }

  int64_t grant_lease(std::chrono::seconds life) override {
    reach();
    server_.leases_[++server_.last_lease_] = {world_.now() + life, life};
    return server_.last_lease_;
  }

  bool renew_lease(int64_t lease) override {
    reach();
    const auto found = server_.leases_.find(lease);
    if (found == server_.leases_.end()) return false;
    found->second.first = world_.now() + found->second.second;
    return true;
  }

 private:
  bool falters() const { return world_.now() < server_.falters_until_; }

  void reach() {
    if (!process_->alive || world_.now() < server_.away_until_ ||
        server_.cables_.is_cut(process_->host, kHost) || (falters() && world_.one_in(16))) {
      fail(ErrorKind::unavailable, "it can't be reached");
    }
    server_.end_old_leases();
  }

  SimulatedEtcd& server_;
  World& world_;
  const ProcessRef process_;
};

std::shared_ptr<etcd::Client> SimulatedEtcd::client_of(const ProcessRef& process) {
  return std::make_shared<Link>(*this, process);
}

void SimulatedEtcd::go_away(Duration time, bool extends_leases) {
  end_old_leases();
  away_until_ = std::max(away_until_, world_.now() + time);
  if (!extends_leases) return;
  for (auto& [id, lease] : leases_) lease.first = away_until_ + lease.second;
}

void SimulatedEtcd::falter(Duration time) { falters_until_ = std::max(falters_until_, world_.now() + time); }

void SimulatedEtcd::end_old_leases() {
  if (std::erase_if(leases_, [&](const auto& each) { return each.second.first < world_.now(); }) == 0) return;
  std::erase_if(entries, [&](const auto& each) {
    return each.second.lease != 0 && !leases_.contains(each.second.lease);
  });
}

bool SimulatedEtcd::apply(const etcd::Change& change) {
  for (const etcd::Entry& condition : change.conditions) {
    const auto found = entries.find(condition.key);
    if ((found == entries.end() ? "" : found->second.value) != condition.value) return false;
  }
  for (const etcd::Entry& put : change.puts) {
    if (put.lease != 0 && !leases_.contains(put.lease)) return false;
  }
  for (const etcd::Entry& put : change.puts) entries[put.key] = put;
  for (const etcd::Span& span : change.deletions)
    entries.erase(entries.lower_bound(span.from), entries.lower_bound(span.to));
  return true;
}

}  // namespace troupe::simulation
