#include "tests/simulation/storm/storm.h"

#include "runtime/etcd/state.h"
#include "tests/simulation/storm/saboteur.h"

namespace troupe::simulation {
namespace {

constexpr Duration kStormTime = 20s;

class Storm {
 public:
  explicit Storm(uint64_t seed) : stage_(seed) {}

  void run() {
    stage_.plan();
    cluster_.start_all();
    world_.check = [this] { check_memory(); };
    world_.every(100ms, [this] { excuses_.watch(saboteur_.disks_fail()); });
    for (int i = world_.between(0, 8); i > 0; --i) sometime([this] { saboteur_.load_and_strike(); });
    for (int i = world_.between(3, 16); i > 0; --i) sometime([this] { work_.change(stage_.any_name()); });
    for (int i = world_.between(10, 40); i > 0; --i) sometime([this] { work_.burst(); });
    for (int i = world_.between(0, 1); i > 0; --i) sometime([this] { work_.replace_client(); });
    if (world_.one_in(3)) sometime([this] { work_.pause(); });
    for (int i = 0; i < 3; ++i)
      sometime([this] { stage_.receipts.ask_for_usage(stage_.clients.at(stage_.any_front())); });
    for (const auto& [name, ledger] : stage_.ledgers) work_.change(name);
    world_.run_for(kStormTime);
    come_to_rest();
    check_receipts();
  }

  World& world() { return world_; }
  StormReport& report() { return stage_.report; }

 private:
  void sometime(Task event) { world_.after(world_.up_to(kStormTime), std::move(event)); }

  void check_memory() const {
    for (const auto& [name, host] : cluster_.hosts) {
      require(!host.cast || host.memory->bytes <= host.settings.host_cache_bytes || host.memory->blocks == 1,
              "{} holds {} bytes of packs, beyond its budget", name, host.memory->bytes);
    }
  }

  void come_to_rest() {
    world_.run_for(6s + kAftermath + 2 * kElectionTime * stage_.elects);
    work_.end_pause();
    work_.await_quiet();
    work_.after_next_change = nullptr;
    // A drain's restart may be yet to come.
    const auto all_serve = [this] {
      return std::ranges::all_of(cluster_.hosts, [](const auto& each) { return each.second.ready; });
    };
    world_.run_for(500ms);
    require(world_.run_until(all_serve, 1min), "a node did not come back");
    world_.run_for(kAftermath);

    excuses_.forget_faults();
    for (const auto& [front, client] : stage_.clients) work_.request_each_name(front);
    work_.await_quiet();
    world_.run_for(500ms);
    for (const auto& [front, client] : stage_.clients) check_at_rest(front, cluster_.status(client));
  }

  void check_receipts() {
    std::vector<std::string> names;
    for (const auto& [name, ledger] : stage_.ledgers) names.push_back(name);
    stage_.receipts.check(stage_.clients.at(stage_.any_front()), names);
    if (!stage_.elects) return;
    stage_.receipts.check_disks(stage_.heads);
    require(cluster_.leaders().size() == 1, "{} heads lead", cluster_.leaders().size());
    stage_.report.elections = std::stoi(cluster_.etcd.entries.at(etcd::kEpochKey).value) - 1;
  }

  void check_at_rest(const std::string& front, const client::Status& status) const {
    require(status.nodes.size() == cluster_.hosts.size(), "{} knows of {} nodes", front, status.nodes.size());
    for (const client::NodeStatus& node : status.nodes) {
      require(node.state == client::NodeState::ready, "{} is {} to {}", node.name, to_string(node.state),
              front);
      require(node.open_requests == 0, "{} has requests open", node.name);
      for (const client::WorkerStatus& worker : node.workers) {
        const client::PoolStatus& pool = worker.pool;
        require(worker.running + worker.waiting == 0, "a worker of {} has requests left", node.name);
        require(pool.free_bytes + pool.cached_bytes + pool.adapter_bytes == pool.total_bytes,
                "a pool of {} has pages that nobody holds", node.name);
      }
    }
  }

  Stage stage_;
  Cluster& cluster_ = stage_.cluster;
  World& world_ = stage_.world;
  Excuses excuses_{stage_};
  Workload work_{stage_, excuses_};
  Saboteur saboteur_{stage_, excuses_, work_};
};

}  // namespace

StormReport run_storm(uint64_t seed, size_t history_lines) {
  Storm storm(seed);
  try {
    storm.run();
  } catch (const std::exception& finding) {
    storm.report().finding = finding.what();
  }
  storm.report().history = storm.world().history(history_lines);
  storm.report().digest = storm.world().digest();
  return storm.report();
}

}  // namespace troupe::simulation
