#include "tests/simulation/world/storm.h"

#include <sqlite3.h>

#include <set>

#include "runtime/etcd/state.h"
#include "tests/simulation/world/name_ledger.h"
#include "tests/simulation/world/receipts.h"

namespace troupe::simulation {
namespace {

using client::FailureKind;

constexpr Duration kStormTime = 20s;
constexpr int kVersions = 9;
// For a lost peer to be noticed, and for a connect that began during a fault to fail.
constexpr Duration kAftermath = 3s;

// For a lease to end, and the next leader to begin.
constexpr Duration kElectionTime = 5s;
constexpr char kEveryFront[] = "";
constexpr char kDisks[] = "disks";

struct Period {
  Instant from;
  Instant until;
};

class Storm {
 public:
  explicit Storm(uint64_t seed) : cluster_(seed), elects_(seed % 4 != 1) {}

  void run() {
    build();
    world_.check = [this] { check_memory(); };
    world_.every(100ms, [this] { note_leaders(), note_who_is_in_touch(); });
    for (int i = world_.between(0, 8); i > 0; --i) sometime(&Storm::load_and_strike);
    for (int i = world_.between(3, 16); i > 0; --i)
      world_.after(world_.up_to(kStormTime), [this] { change(any_name()); });
    for (int i = world_.between(10, 40); i > 0; --i) sometime(&Storm::burst);
    for (int i = world_.between(0, 1); i > 0; --i) sometime(&Storm::replace_client);
    if (world_.one_in(3)) sometime(&Storm::pause);
    for (int i = 0; i < 3; ++i)
      world_.after(world_.up_to(kStormTime), [this] { receipts_.ask_for_usage(clients_.at(any_front())); });
    for (const auto& [name, ledger] : ledgers_) change(name);
    world_.run_for(kStormTime);
    come_to_rest();
    check_receipts();
  }

  World& world() { return world_; }
  StormReport report;

 private:
  // A front, and whether the client is within its node, as HTTP's is. That one outlasts a freeze.
  using Caller = std::pair<std::string, bool>;

  struct Fault {
    Period period;
    std::set<std::string> hosts;
  };

  void sometime(void (Storm::*event)()) {
    world_.after(world_.up_to(kStormTime), [=, this] { (this->*event)(); });
  }
  const std::string& any_name() { return world_.pick(ledgers_).first; }
  const std::string& any_host() { return world_.pick(cluster_.hosts).first; }
  const std::string& any_front() { return world_.pick(clients_).first; }

  // Mostly the leader.
  std::string any_head() {
    const std::vector<std::string> leaders = cluster_.leaders();
    return leaders.empty() || world_.one_in(4) ? world_.pick(heads_) : world_.pick(leaders);
  }
  bool touches_head(const Fault& fault) const {
    return std::ranges::any_of(fault.hosts, [&](const std::string& host) {
      return heads_.contains(host) || host == kDisks || host == SimulatedEtcd::kHost;
    });
  }

  void build() {
    if (elects_) heads_.insert("n1");
    if (elects_ && !world_.one_in(4)) heads_.insert("n2");
    for (int i = 0, nodes = world_.between(3, 5); i < nodes; ++i) {
      const std::string name = i == 0 ? "head" : fmt::format("n{}", i);
      const int workers = i == 2 ? world_.between(1, 2) : world_.between(0, 1);
      NodeSettings& node = cluster_.plan(name, i <= 1 || heads_.contains(name) || world_.one_in(4), workers,
                                         world_.between(12, 40));
      node.host_cache_bytes = size_t{32} << world_.between(10, 14);
      for (EngineOptions& worker : node.workers) {
        worker.max_running = world_.between(1, 8);
        worker.step_tokens = world_.between(16, 64);
        worker.pipeline_depth = world_.between(1, 2);
      }
      if (node.front) clients_.emplace(name, cluster_.connect(name));
    }
    if (elects_) cluster_.plan_heads({heads_.begin(), heads_.end()}, world_.between(2000, 30'000));
    for (int i = world_.between(1, 4); i > 0; --i) ledgers_[fmt::format("adapter{}", i)];
    cluster_.on_stop = [this](const std::string& name) { restart_later(name); };
    cluster_.cables.transfer_fails = [this] {
      return world_.now() < transfers_fail_until_ && world_.one_in(2);
    };
    cluster_.catalogue_fails = [this](int action, std::string_view) {
      const bool counts = action == SQLITE_SELECT || action == SQLITE_INSERT || action == SQLITE_DELETE;
      return counts && world_.now() < disk_fails_until_ && world_.one_in(4);
    };
    cluster_.start_all();
  }

  // Faults.

  void load_and_strike() {
    for (int i = world_.between(0, 3); i > 0; --i) burst();
    if (world_.one_in(2)) {
      const std::string& host = any_host();
      world_.note("slows " + host);
      cluster_.hosts.at(host).process->busy_until = world_.now() + world_.up_to(4s);
    }
    world_.after(world_.up_to(300ms), [this] { strike(); });
  }

  void strike() {
    ++report.faults;
    if (elects_ && world_.one_in(2)) return strike_heads();
    const std::string host = any_host(), other = world_.one_in(2) ? any_head() : any_host();
    const Duration time = world_.up_to(world_.one_in(3) ? 1s : 6s);
    const int kind = world_.between(0, 11);
    if (kind < 2) {
      if (cluster_.hosts.at(host).cast) kill(host);
    } else if (kind < 5) {
      freeze(host, time);
    } else if (kind == 5 && host != other) {
      cut(host, other, time);
    } else if (kind == 6 || kind > 9) {
      reset(host, kind == 6 ? other : any_front());
    } else if (kind == 7 && (elects_ || host != "head")) {
      drain(host);
    } else {
      world_.note(fmt::format("{} fail for {:.3f} s", kind == 8 ? "transfers" : "the disk's calls",
                              Seconds(time).count()));
      Instant& until = kind == 8 ? transfers_fail_until_ : disk_fails_until_;
      until = std::max(until, world_.now() + time);
      record({kind == 8 ? "transfers" : kDisks}, time);
    }
    work_beside_fault(host, time);
  }

  void strike_heads() {
    const std::string head = any_head();
    const Duration time = 2s + world_.up_to(5s);
    const int kind = world_.between(0, 7);
    if (kind < 2 && report.lost_disks > 0) {
      if (cluster_.hosts.at(head).cast) kill(head);
    } else if (kind < 2) {
      // At the worst moment.
      loses_disk_at_next_change_ = true;
      change(any_name());
    } else if (kind < 4) {
      freeze(head, time);
    } else if (kind < 6) {
      cut(head, SimulatedEtcd::kHost, time);
      for (const std::string& other : heads_) {
        if (kind == 5 && other != head) cut(head, other, time);
      }
    } else {
      world_.note(
          fmt::format("etcd {} for {:.3f} s", kind == 6 ? "is away" : "falters", Seconds(time).count()));
      if (kind == 6) cluster_.etcd.go_away(time, world_.one_in(2));
      if (kind == 7) cluster_.etcd.falter(time);
      record({SimulatedEtcd::kHost}, kind == 6 ? time : time + 5s);
    }
    work_beside_fault(head, time);
    world_.after(time - world_.up_to(1s), [this] { change(any_name()); });
  }

  void lose_disk(const std::string& head) {
    if (cluster_.hosts.at(head).cast) kill(head);
    cluster_.erase_disk(head);
    ++report.lost_disks;
  }

  // Most faults in logic show only when something happens beside a fault, or just as it ends.
  void work_beside_fault(const std::string& host, Duration time) {
    for (const Duration span : {time, time / 8})
      world_.after(world_.up_to(span), [this] { change(any_name()); });
    world_.after(std::max<Duration>(time - 1ms, 0s), [this, host] { request_each_name(host); });
  }

  void record(std::set<std::string> hosts, Duration time) {
    faults_.push_back({{world_.now(), world_.now() + time + kAftermath}, std::move(hosts)});
    if (elects_ && touches_head(faults_.back())) faults_.back().period.until += kElectionTime;
  }

  void keep_from_head(const std::string& host, Duration time) {
    for (const auto& [front, client] : clients_) {
      if ((elects_ || front != "head") && (host == kEveryFront || host == front))
        cut_off_[front].push_back({world_.now(), world_.now() + time});
    }
  }

  void misses_news(const std::string& host, Duration time) {
    misses_news_until_[host] = std::max(misses_news_until_[host], world_.now() + time);
  }

  void kill(const std::string& host) {
    cluster_.kill(host);
    restart_later(host);
  }

  void restart_later(const std::string& host) {
    std::erase_if(open_, [&](const auto& each) { return each.second == Caller(host, true); });
    const Duration time = world_.up_to(4s);
    record({host}, time);
    misses_news(host, time);
    // A connect to a dead head is refused at once, so the next one soon follows.
    if (heads_.contains(host) && !elects_) keep_from_head(kEveryFront, time + 500ms);
    world_.after(time, [this, host] { cluster_.start(host); });
  }

  // A frozen front is not cut off: once it wakes it can reach the head.
  void freeze(const std::string& host, Duration time) {
    cluster_.freeze(host, time);
    misses_news(host, time);
    record({host}, time);
    if (heads_.contains(host) && !elects_) keep_from_head(kEveryFront, time + kAftermath);
  }

  void cut(const std::string& one, const std::string& other, Duration time) {
    for (const std::string& host : {one, other}) misses_news(host, time);
    world_.note(fmt::format("cuts {} from {} for {:.3f} s", one, other, Seconds(time).count()));
    cluster_.cables.cut(one, other, time);
    record({one, other}, time);
    if (heads_.contains(one)) keep_from_head(other, time + kAftermath);
    if (heads_.contains(other)) keep_from_head(one, time + kAftermath);
  }

  void reset(const std::string& one, const std::string& other) {
    world_.note(fmt::format("resets the connection of {} and {}", one, other));
    cluster_.cables.reset(one, other);
    record({one, other}, 0s);
  }

  void drain(const std::string& host) {
    world_.note("drains " + host);
    const std::string front = any_front();
    // Until the node has ended, which makes a fault of its own.
    record({host}, 0s);
    const size_t fault = faults_.size() - 1;
    faults_[fault].period.until = Instant::max();
    ++open_calls_;
    clients_.at(front).drain(
        host, in_world<Done>([=, this, began = world_.now()](Result<Done>& drained) {
          faults_[fault].period.until =
              world_.now() + (drained.ok() ? kAftermath + kElectionTime * elects_ : 1min);
          if (!drained.ok())
            explain("a drain", drained.failure(), front, began, /*needs_head=*/true, /*own_faults=*/1);
        }));
  }

  // The client's process dies with its requests open.
  void replace_client() {
    if (open_calls_ > 0) return;
    const std::string front = any_front();
    world_.note("replaces the client of " + front);
    std::erase_if(open_, [&](const auto& each) { return each.second == Caller(front, false); });
    clients_.at(front) = cluster_.connect(front);
  }

  // Work.

  // Ends an open call. The client would log what its callback throws.
  template <class T>
  Callback<T> in_world(const std::function<void(Result<T>&)>& done) {
    return [=, this](const Result<T>& result) {
      --open_calls_;
      world_.after(0s, [done, result = result]() mutable { done(result); });
    };
  }

  static std::string label_of(const std::string& name, size_t entry) {
    return fmt::format("change {} of {}", entry, name);
  }

  void change(const std::string& name) {
    const std::string front = any_front();
    const int kind = world_.between(0, 5);
    const ToyAdapter& toy = toy_adapter(world_.between(0, kVersions - 1));
    const std::string goal = kind == 0   ? NameLedger::kAbsent
                             : kind == 1 ? NameLedger::kAnyVersion
                                         : toy.fingerprint;
    const size_t entry = ledgers_[name].begin(goal, world_.now());
    const client::Client client = clients_.at(front).on_behalf_of({.via = label_of(name, entry)});
    world_.note(fmt::format("change {} of {} to '{:.6}' begins at {}", entry, name, goal, front));
    ++open_calls_;
    const auto done =
        in_world<client::Adapter>(std::bind_front(&Storm::changed, this, name, entry, front, world_.now()));
    if (kind == 0) {
      return client.remove_adapter(name, [done](const Result<Done>& removed) {
        done(removed.ok() ? Result<client::Adapter>(client::Adapter{}) : removed.failure());
      });
    }
    if (kind == 1) return client.roll_back_adapter(name, 0, done);
    if (kind == 2)
      return client.add_adapter({name, "", client::read_adapter_folder(toy.folder), {}, true}, done);
    client.add_adapter({.name = name, .source = toy.folder, .replace = true}, done);
  }

  void changed(const std::string& name, size_t entry, const std::string& front, Instant began,
               Result<client::Adapter>& result) {
    world_.note(fmt::format(
        "change {} of {}: {}", entry, name,
        result.ok() ? "acknowledged " + result.value().fingerprint.substr(0, 6) : result.failure().message));
    report.changes += result.ok();
    if (result.ok()) {
      receipts_.acknowledged(label_of(name, entry));
      if (std::exchange(loses_disk_at_next_change_, false)) lose_disk(any_head());
      world_.after(1us, [=, this] { request(any_front(), name, 4); });
      return ledgers_[name].acknowledge(entry, result.value().fingerprint, world_.now());
    }
    const Failure& failure = result.failure();
    const auto says = [&](const char* words) { return failure.message.find(words) != std::string::npos; };
    if (failure.kind == FailureKind::not_found || says("catalogue") || says("nothing can be changed") ||
        says("second head")) {
      ledgers_[name].refuse(entry);
      receipts_.refused(label_of(name, entry));
    }
    if (failure.kind != FailureKind::not_found)
      explain("a change", failure, front, began, /*needs_head=*/true);
  }

  // Either call may fail beside a fault.
  void pause() {
    using enum client::SteeringAction;
    const auto steer = [this](client::SteeringAction action) {
      world_.note(action == resume ? "resumes a tenant" : "pauses a tenant");
      clients_.at(any_front()).steer({.action = action, .tenant = "one"}, [](const auto&) {});
    };
    for (int i = 0; i < 3; ++i) burst();
    world_.after(world_.up_to(300ms),
                 std::bind_front(steer, world_.one_in(2) ? pause_and_keep : pause_and_wait));
    world_.after(300ms + world_.up_to(2s), std::bind_front(steer, resume));
    has_paused_ = true;
  }

  void end_pause() {
    const client::Steering order{.action = client::SteeringAction::resume, .tenant = "one"};
    // A drained front may be about to restart.
    for (int tries = 0; has_paused_; ++tries) {
      require(tries < 20, "a tenant can't be resumed");
      has_paused_ =
          !cluster_.await<client::Steered>([&](auto done) { clients_.at(any_front()).steer(order, done); })
               .ok();
    }
  }

  void burst() {
    const std::string front = any_front();
    for (int i = world_.between(1, 3); i > 0; --i) request(front, world_.one_in(5) ? "base" : any_name(), 60);
  }

  void request_each_name(const std::string& host) {
    for (const auto& [name, ledger] : ledgers_)
      request(clients_.contains(host) ? host : any_front(), name, 4);
  }

  void request(const std::string& front, const std::string& name, int most_tokens) {
    client::Request asked = toy_request(name, world_.between(1, 40), world_.between(1, most_tokens));
    asked.id = fmt::format("r{}", ++requests_);
    asked.n = world_.one_in(8) ? 3 : 1;
    asked.tenant = world_.one_in(2) ? "one" : "other";
    world_.note(fmt::format("{} for {} begins at {}", asked.id, name, front));
    const Cast* node = world_.one_in(2) ? cluster_.hosts.at(front).cast.get() : nullptr;
    const std::shared_ptr<Answer> answer =
        cluster_.generate(node ? client::Client(node->connection()) : clients_.at(front), asked);
    open_[asked.id] = {front, node != nullptr};
    answer->on_start = [this, front](const Answer& started) {
      check_name(started, front, started.fingerprint);
    };
    answer->on_end = std::bind_front(&Storm::ended, this, front);
    if (!world_.one_in(10)) return;
    world_.after(world_.up_to(300ms), [this, answer] {
      open_.erase(answer->request.id);
      answer->generation.cancel();
    });
  }

  void ended(const std::string& front, const Answer& answer) {
    world_.note(
        fmt::format("{} ends: {}", answer.request.id, answer.failure ? answer.failure->message : "whole"));
    open_.erase(answer.request.id);
    report.answered += !answer.failure;
    if (!answer.failure) return;
    if (answer.failure->message.starts_with("there is no model"))
      return check_name(answer, front, NameLedger::kAbsent);
    ++report.failed;
    explain(answer.request.id, *answer.failure, front, answer.began, /*needs_head=*/!elects_);
  }

  // Invariants.

  // One fault that touches only workers, or only transfers, must fail nothing. With several heads,
  // one that touches a head or etcd must fail no request.
  void explain(const std::string& what, const Failure& failure, const std::string& front, Instant began,
               bool needs_head, int own_faults = 0) const {
    int others = -own_faults;
    for (const Fault& fault : faults_) {
      if (fault.period.until < began) continue;
      if ((needs_head && touches_head(fault)) || fault.hosts.contains(kDisks) || fault.hosts.contains(front))
        return;
      ++others;
    }
    require(others > 1 - own_faults, "{} failed for no good reason: {}", what, failure.message);
  }

  bool was_cut_off(const std::string& front, Instant since) {
    return std::ranges::any_of(cut_off_[front], [&](const Period& period) { return period.until >= since; });
  }

  void note_who_is_in_touch() {
    for (const auto& [front, client] : clients_) {
      Period& touch = in_touch_[front];
      if (!world_.runs(*cluster_.hosts.at(front).process) || was_cut_off(front, world_.now()) ||
          world_.now() < disk_fails_until_ || std::ranges::any_of(faults_, [&](const Fault& fault) {
            return touches_head(fault) && fault.period.until > world_.now();
          })) {
        touch.from = world_.now();
      }
      if (world_.now() - touch.from > kAftermath) touch.until = world_.now() - 200ms;
    }
  }

  // With no leader, or a deposed one, a front that has been away can't learn what it missed.
  void note_leaders() {
    const auto runs = [&](const std::string& head) { return world_.runs(*cluster_.hosts.at(head).process); };
    const auto leaders = std::ranges::count_if(cluster_.leaders(), runs);
    report.had_split_brain |= leaders > 1;
    const auto is_cut = [&](const std::string& head) {
      return cluster_.cables.is_cut(head, SimulatedEtcd::kHost);
    };
    if (!elects_ || (leaders == 1 && std::ranges::none_of(cluster_.leaders(), is_cut))) return;
    for (const auto& [host, until] : misses_news_until_) {
      if (in_touch_[host].until < until) keep_from_head(host, kAftermath);
    }
  }

  // A front that can't reach the head knows at least what was acknowledged when it last could.
  void check_name(const Answer& answer, const std::string& front, const std::string& fingerprint) {
    const std::string& name = answer.request.model.name;
    if (name == "base") return require(fingerprint == "base", "{} got an adapter", answer.request.id);
    note_leaders();
    const Instant horizon =
        was_cut_off(front, answer.began) ? std::min(in_touch_[front].until, answer.began) : answer.began;
    require(ledgers_.at(name).allows(fingerprint, horizon),
            "{} found {} to be '{:.6}', which it no longer was", answer.request.id, name, fingerprint);
  }

  void check_memory() const {
    for (const auto& [name, host] : cluster_.hosts) {
      require(!host.cast || host.memory->bytes <= host.settings.host_cache_bytes || host.memory->blocks == 1,
              "{} holds {} bytes of packs, beyond its budget", name, host.memory->bytes);
    }
  }

  void await_quiet() {
    const bool quiet =
        world_.run_until([this] { return open_.empty() && open_calls_ == 0; }, Cluster::kPatience);
    require(quiet, "{} never ended", open_.empty() ? "a call" : open_.begin()->first);
  }

  void come_to_rest() {
    world_.run_for(6s + kAftermath + 2 * kElectionTime * elects_);
    end_pause();
    await_quiet();
    loses_disk_at_next_change_ = false;
    // A drain's restart may be yet to come.
    const auto all_serve = [this] {
      return std::ranges::all_of(cluster_.hosts, [](const auto& each) { return each.second.ready; });
    };
    world_.run_for(500ms);
    require(world_.run_until(all_serve, 1min), "a node did not come back");
    world_.run_for(kAftermath);

    faults_.clear();
    for (const auto& [front, client] : clients_) request_each_name(front);
    await_quiet();
    world_.run_for(500ms);
    for (const auto& [front, client] : clients_) check_at_rest(front, cluster_.status(client));
  }

  void check_receipts() {
    std::vector<std::string> names;
    for (const auto& [name, ledger] : ledgers_) names.push_back(name);
    receipts_.check(clients_.at(any_front()), names);
    if (!elects_) return;
    receipts_.check_disks(heads_);
    require(cluster_.leaders().size() == 1, "{} heads lead", cluster_.leaders().size());
    report.elections = std::stoi(cluster_.etcd.entries.at(etcd::kEpochKey).value) - 1;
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

  Cluster cluster_;
  World& world_ = cluster_.world;
  const bool elects_;
  std::set<std::string> heads_ = {"head"};
  Receipts receipts_{cluster_};
  bool loses_disk_at_next_change_ = false;
  std::map<std::string, client::Client> clients_;  // by front
  std::map<std::string, NameLedger> ledgers_;
  std::map<std::string, Caller> open_;  // by request
  int open_calls_ = 0;
  int requests_ = 0;
  bool has_paused_ = false;

  std::vector<Fault> faults_;
  std::map<std::string, std::vector<Period>> cut_off_;  // when each front may not have reached the head
  std::map<std::string, Period> in_touch_;  // since when it has, and up to when it surely heard all
  std::map<std::string, Instant> misses_news_until_;
  Instant transfers_fail_until_;
  Instant disk_fails_until_;
};

}  // namespace

StormReport run_storm(uint64_t seed, size_t history_lines) {
  Storm storm(seed);
  try {
    storm.run();
  } catch (const std::exception& finding) {
    storm.report.finding = finding.what();
  }
  storm.report.history = storm.world().history(history_lines);
  storm.report.digest = storm.world().digest();
  return storm.report;
}

}  // namespace troupe::simulation
