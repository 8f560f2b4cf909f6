#include "simulation.h"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <random>

#include "runtime/policy/lru.h"
#include "runtime/policy/placement.h"

namespace troupe::bench {
namespace {

constexpr int kShortest = 8, kLongest = 512;  // of prompts and of answers
constexpr int kRingPoints = 64;

uint64_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

struct Request {
  std::string adapter;
  int prompt = 0;
  int answer = 0;
  double arrived = 0;
};

// One on each node.
struct Worker {
  explicit Worker(const Scenario& scenario) : pool(scenario.pool_adapters), cache(scenario.cache_adapters) {}

  Lru<double> pool;  // when each adapter is there
  Lru<double> cache;
  std::deque<Request> waiting;
  std::map<int64_t, Request> running;
  int64_t queued_tokens = 0;
  double prefill_free_at = 0;
  double link_free_at = 0;

  int requests() const { return static_cast<int>(waiting.size() + running.size()); }
};

class Simulation {
 public:
  explicit Simulation(const Scenario& scenario)
      : scenario_(scenario), trace_(scenario.seed), faults_(scenario.seed + 1) {
    std::vector<double> weights(scenario.adapters);
    for (size_t rank = 0; rank < weights.size(); ++rank) weights[rank] = 1.0 / (rank + 1);
    popularity_ = {weights.begin(), weights.end()};
  }

  Outcome run() {
    const int initial = scenario_.scaling ? scenario_.scaling->min_workers : scenario_.workers;
    for (int i = 0; i < initial; ++i) start_worker();
    arrive();
    if (scenario_.seconds_between_kills > 0) kill_later();
    if (scenario_.scaling) scale(std::make_shared<Scaling>(*scenario_.scaling));
    while (!events_.empty()) {
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    }
    std::ranges::sort(waits_);
    outcome_.median_wait = waits_.at(waits_.size() / 2);
    outcome_.p99_wait = waits_.at(waits_.size() * 99 / 100);
    outcome_.decision_seconds /= decisions_;
    return outcome_;
  }

 private:
  Instant clock() const { return Instant(std::chrono::duration_cast<Instant::duration>(Seconds(now_))); }
  bool measured(const Request& request) const { return request.arrived > scenario_.seconds / 2; }
  void at(double time, std::function<void()> event) { events_.emplace(time, std::move(event)); }
  // For what recurs, until the scenario ends.
  void again(double delay, std::function<void()> event) {
    if (now_ + delay < scenario_.seconds) at(now_ + delay, std::move(event));
  }

  void start_worker() {
    // Ids are given in order, so a worker's node can have the same.
    const WorkerId id = placement_.add_worker(++started_, {scenario_.max_running, 400'000});
    placement_.set_open(id, true);
    workers_.try_emplace(id, scenario_);
    for (int point = 0; point < kRingPoints; ++point)
      ring_[hash_of(std::to_string(id * kRingPoints + point) + "w")] = id;
    report(id);
  }

  void stop_worker(WorkerId id) {
    auto gone = workers_.extract(id);
    placement_.remove_worker(id);
    caches_.remove_node(id);
    std::erase_if(ring_, [id](const auto& point) { return point.second == id; });
    by_load_.erase({loads_[id], id});
    open_requests_ -= gone.mapped().requests();
    for (auto& [serial, request] : gone.mapped().running) route(std::move(request));
    for (Request& request : gone.mapped().waiting) route(std::move(request));
  }

  void kill_later() {
    again(std::exponential_distribution(1 / scenario_.seconds_between_kills)(faults_), [this] {
      kill_later();
      if (workers_.size() < 2) return;
      ++outcome_.kills;
      stop_worker(std::next(workers_.begin(), faults_() % workers_.size())->first);
      at(now_ + scenario_.start_seconds, [this] { start_worker(); });
    });
  }

  void scale(const std::shared_ptr<Scaling>& scaling) {
    ClusterLoad load{static_cast<int>(workers_.size())};
    for (const auto& [id, worker] : workers_) {
      if (!worker.waiting.empty())
        load.queue_delay += Seconds(now_ - worker.waiting.front().arrived) / load.workers;
      load.batch_use += double(worker.requests()) / scenario_.max_running / load.workers;
    }
    auto& counts = outcome_.worker_counts;
    if (counts.empty() || counts.back() != load.workers) counts.push_back(load.workers);
    const ScalingStep step = scaling->decide(load, clock());
    if (step == ScalingStep::grow) at(now_ + scenario_.start_seconds, [this] { start_worker(); });
    if (step == ScalingStep::shrink) stop_worker(workers_.rbegin()->first);
    again(0.25, [=, this] { scale(scaling); });
  }

  void arrive() {
    std::uniform_int_distribution length(kShortest, kLongest);
    Request request{std::to_string(popularity_(trace_)), length(trace_), length(trace_), now_};
    outcome_.requests += measured(request);
    route(std::move(request));
    const double life = (kShortest + kLongest) / 2.0 * scenario_.step_seconds;
    const double rate = scenario_.demand(now_) * scenario_.workers * scenario_.max_running / life;
    again(std::exponential_distribution(rate)(trace_), [this] { arrive(); });
  }

  WorkerId choose(const Request& request) {
    if (scenario_.routing == Routing::least_loaded) return by_load_.begin()->second;
    if (scenario_.routing == Routing::placement) {
      const Demand demand{
          request.adapter, scenario_.adapter_bytes, request.prompt, {}, caches_.holders(request.adapter)};
      return placement_.place(demand, clock()).value_or(0);
    }
    const double bound = 1.25 * (open_requests_ + 1) / workers_.size();
    for (auto point = ring_.lower_bound(hash_of(request.adapter));; ++point) {
      if (point == ring_.end()) point = ring_.begin();
      if (scenario_.routing == Routing::hashing || loads_[point->second] < bound) return point->second;
    }
  }

  void route(Request request) {
    const auto began = std::chrono::steady_clock::now();
    const WorkerId id = choose(request);
    outcome_.decision_seconds += Seconds(std::chrono::steady_clock::now() - began).count();
    ++decisions_;
    ++open_requests_;
    workers_.at(id).queued_tokens += request.prompt;
    workers_.at(id).waiting.push_back(std::move(request));
    admit(id);
  }

  void report(WorkerId id) {
    const Worker& worker = workers_.at(id);
    placement_.set_load(id, {worker.requests(), worker.queued_tokens});
    by_load_.erase({loads_[id], id});
    by_load_.emplace(loads_[id] = worker.requests(), id);
  }

  // When the request's adapter is in the worker's pool.
  double load_adapter(WorkerId id, Worker& worker, const Request& request) {
    const std::string& adapter = request.adapter;
    if (const double* ready = worker.pool.use(adapter)) return *ready;
    outcome_.pool_misses += measured(request);
    if (!worker.cache.use(adapter)) {
      outcome_.cache_misses += measured(request);
      worker.link_free_at =
          std::max(now_, worker.link_free_at) + scenario_.adapter_bytes / scenario_.fetch_bytes_per_second;
      for (const auto& evicted : worker.cache.put(adapter, worker.link_free_at))
        caches_.set_held(id, evicted.key, false);
      caches_.set_held(id, adapter, true);
    }
    const double ready = std::max(now_, *worker.cache.peek(adapter)) +
                         scenario_.adapter_bytes / scenario_.copy_bytes_per_second;
    for (const auto& evicted : worker.pool.put(adapter, ready))
      placement_.set_resident(id, evicted.key, false);
    placement_.set_resident(id, adapter, true);
    return ready;
  }

  void admit(WorkerId id) {
    Worker& worker = workers_.at(id);
    while (!worker.waiting.empty() && std::ssize(worker.running) < scenario_.max_running) {
      const int64_t serial = ++last_serial_;
      const Request& request = worker.running[serial] = std::move(worker.waiting.front());
      worker.waiting.pop_front();
      at(std::max(now_, load_adapter(id, worker, request)), on(id, serial, &Simulation::prefill));
    }
    report(id);
  }

  // An event of a running request, which is void if its worker has died.
  std::function<void()> on(WorkerId id, int64_t serial,
                           void (Simulation::*event)(WorkerId, int64_t, Worker&)) {
    return [=, this] {
      if (const auto worker = workers_.find(id); worker != workers_.end())
        (this->*event)(id, serial, worker->second);
    };
  }

  void prefill(WorkerId id, int64_t serial, Worker& worker) {
    const double duration = worker.running.at(serial).prompt / scenario_.prefill_tokens_per_second;
    worker.prefill_free_at = std::max(now_, worker.prefill_free_at) + duration;
    at(worker.prefill_free_at, on(id, serial, &Simulation::first_token));
  }

  void first_token(WorkerId id, int64_t serial, Worker& worker) {
    Request& request = worker.running.at(serial);
    if (measured(request)) waits_.push_back(now_ - request.arrived);
    request.arrived = 0;  // a resumed request counts once
    worker.queued_tokens -= request.prompt;
    report(id);
    at(now_ + request.answer * scenario_.step_seconds, on(id, serial, &Simulation::finish));
  }

  void finish(WorkerId id, int64_t serial, Worker& worker) {
    worker.running.erase(serial);
    --open_requests_;
    admit(id);
  }

  const Scenario& scenario_;
  std::mt19937_64 trace_;
  std::mt19937_64 faults_;
  std::discrete_distribution<int> popularity_;
  std::multimap<double, std::function<void()>> events_;
  double now_ = 0;

  Placement placement_;
  CacheMap caches_;
  std::map<WorkerId, Worker> workers_;
  NodeId started_ = 0;
  int64_t last_serial_ = 0;

  // For the rival routings.
  std::map<uint64_t, WorkerId> ring_;
  std::unordered_map<WorkerId, int> loads_;
  std::set<std::pair<int, WorkerId>> by_load_;
  int64_t open_requests_ = 0;

  Outcome outcome_;
  std::vector<double> waits_;
  int64_t decisions_ = 0;
};

}  // namespace

Outcome simulate(const Scenario& scenario) { return Simulation(scenario).run(); }

}  // namespace troupe::bench
