#include "actors/worker/worker.h"

#include <set>

#include "actors/protocol/job.h"
#include "actors/worker/grammars.h"
#include "actors/worker/shard_group.h"
#include "runtime/policy/lru.h"

namespace troupe {
namespace {

// A step is sent in parts, since a large batch's vectors together could pass the limit of a message.
constexpr size_t kValuesInMessage = 1 << 16;

wire::Progress to_progress(uint64_t request, int attempt, const RequestUpdate& update) {
  wire::Progress progress{request, attempt, {}, update.cached_tokens};
  progress.rejected_predictions = update.rejected_predictions;
  progress.values = update.values;
  for (const ScoredToken& token : update.tokens) {
    wire::Scored& scored = progress.tokens.emplace_back(wire::Scored{
        token.position, token.token, token.logprob, {}, token.drafted, token.predicted, token.rank});
    for (const auto& [id, logprob] : token.top) scored.top.push_back({id, logprob});
  }
  if (update.finish != FinishReason::none) progress.ending = wire::Ending::finished;
  if (update.error) {
    progress.ending = update.needs_larger_pool ? wire::Ending::pool_too_small : wire::Ending::failed;
    progress.failure = to_failure(*update.error);
  }
  return progress;
}

// Stands between one device and the cluster. It has an engine if it works alone or leads a formed group.
class Worker final : public Recipient<wire::WorkerMessage> {
 public:
  Worker(Network& network, WorkerSettings settings) : Recipient(network), settings_(std::move(settings)) {
    if (device().options().shard.count == 1) {
      start_engine(std::make_unique<Engine>(settings_.device, GroupLinks{}));
    } else {
      group_.emplace(*this, settings_.device, settings_.group, settings_.slot,
                     LinkOptions{settings_.host, settings_.step_timeout},
                     ShardGroup::Listener{std::bind_front(&Worker::start_engine, this),
                                          [this] { return give_up_engine(); }, settings_.on_failure});
    }
    every(250ms, [this] { tick(); });
  }

  void on(const Sender&, const wire::Membership& membership) {
    if (group_) group_->set_members(membership);
  }

  void on(const Sender& from, const wire::Invite& invitation) {
    if (!group_) refuse("it is in no group");
    group_->accept(from, invitation);
  }

  void on(const Sender& from, wire::Submit submit) {
    on(from, wire::Withdraw{submit.request});
    const RequestId id = ++last_id_;
    ids_[{from.peer, submit.request}] = id;
    requests_[id] = {from.peer,
                     submit.request,
                     submit.attempt,
                     std::move(submit.name),
                     submit.job.content,
                     std::ssize(submit.job.tokens),
                     now(),
                     {submit.job.tenant, submit.job.tenant_weight}};
    if (!engine_ || now() < handing_over_until_) return give_back(wire::Ending::handed_over);
    if (submit.job.grammar.empty()) return run(to_engine_request(id, std::move(submit.job)));
    wire::Job job{.tenant = submit.job.tenant,
                  .tenant_weight = submit.job.tenant_weight,
                  .grammar = std::move(submit.job.grammar),
                  .vocabulary = submit.job.vocabulary};
    const auto request = std::make_shared<EngineRequest>(to_engine_request(id, std::move(submit.job)));
    grammars_.find_guide(
        from.peer, submit.request, std::move(job), [this, request](Result<std::shared_ptr<Guide>> guide) {
          if (!requests_.contains(request->id)) return;
          if (!guide.ok())
            return stepped(
                {{{.id = request->id, .finish = FinishReason::failed, .error = to_error(guide.failure())}}},
                stats_);
          request->guide = guide.value();
          run(std::move(*request));
        });
  }

  void on(const Sender& from, wire::Withdraw withdraw) {
    const auto found = ids_.find({from.peer, withdraw.request});
    if (found == ids_.end()) return;
    cancel(found->second);
    report_soon();
  }

  void on(const Sender& from, wire::Settle settle) {
    if (const auto leader = group_ ? group_->leader() : std::nullopt) {
      return ask<int>(leader->peer, wire::ToWorker{leader->slot, settle}, kQuickAnswer, answering<int>(from));
    }
    // The sender repeats the order for as long as it stands, so it can lapse soon.
    handing_over_until_ = settle.hand_over ? now() + 1s : Instant();
    if (settle.hand_over) give_back(wire::Ending::handed_over);
    network.answer(from, static_cast<int>(requests_.size()));
  }

  void on(const Sender&, wire::Forget forget) {
    labels_.erase(forget.content);
    command([content = std::move(forget.content)](Engine& engine) { engine.forget_adapter(content); });
  }

  void on(const Sender& from, const wire::StatusQuery& query) {
    // A busy engine gave its figures with its last step, and asking again would wait for the next.
    if (!engine_ || !requests_.empty() || time_in_step() > 250ms) return network.answer(from, status(query));
    refresh_stats([=, this] { network.answer(from, status(query)); });
  }

  void on(const Sender&, wire::Joined) {
    for (const std::string& content : resident_) changes_.push_back({content, true});
    report();
  }

 private:
  void receive(const Sender& from, wire::WorkerMessage& message) override { unpack(*this, from, message); }
  void end_turn() override { expect(ids_.size() == requests_.size(), "each request has one id at a worker"); }

  void peer_lost(const LostPeer& lost) override {
    if (group_) group_->peer_lost(lost);
    for (auto each = ids_.lower_bound({lost.peer, 0});
         each != ids_.end() && each->first.first == lost.peer;) {
      cancel((each++)->second);
      report_soon();
    }
  }

  struct Served {
    std::string front;
    uint64_t request = 0;
    int attempt = 0;
    std::string name;
    std::string content;
    int64_t tokens = 0;
    Instant since;
    Share share;
    bool running = false;
  };

  using Steps = std::map<std::string, wire::Step>;  // by front

  const ModelShard& device() const { return *settings_.device; }
  Seconds time_in_step() const { return engine_ ? engine_->time_in_step() : Seconds::zero(); }

  void command(std::function<void(Engine&)> order) {
    if (engine_) engine_->post(std::move(order));
  }

  void run(EngineRequest request) {
    command([request = std::move(request)](Engine& engine) mutable { engine.submit(std::move(request)); });
  }

  void start_engine(std::unique_ptr<Engine> engine) {
    stats_ = engine->stats();
    // What an engine said before it was given up is void. A transfer may keep it beyond this actor's end.
    const int serial = engines_given_up_;
    const auto on_events = [this, serial, inbox = mailbox](EngineEvents events, const EngineStats& stats) {
      inbox->post([this, serial, events = std::move(events), stats] {
        if (serial == engines_given_up_) stepped(events, stats);
      });
    };
    const auto on_failure = [this, serial, inbox = mailbox](const std::string& cause) {
      inbox->post([this, serial, cause] {
        if (serial == engines_given_up_) failed(cause);
      });
    };
    engine_ = std::make_shared<EngineThread>(std::move(engine), EngineThread::Listener{on_events, on_failure},
                                             start_threads(1),
                                             std::bind_front(&Platform::now, &network.platform()));
  }

  void failed(const std::string& cause) {
    if (group_) return group_->break_up(cause);
    settings_.on_failure(cause);
  }

  std::shared_ptr<EngineThread> give_up_engine() {
    std::shared_ptr<EngineThread> engine = std::exchange(engine_, nullptr);
    ++engines_given_up_;
    refreshing_ = false;
    stats_ = {};
    give_back(wire::Ending::group_broke);
    for (const std::string& content : std::exchange(resident_, {})) changes_.push_back({content, false});
    return engine;
  }

  void erase(RequestId id) {
    const auto served = requests_.extract(id);
    ids_.erase({served.mapped().front, served.mapped().request});
  }

  void cancel(RequestId id) {
    erase(id);
    command([id](Engine& engine) { engine.cancel(id); });
  }

  void send(Steps& steps) {
    for (auto& [front, step] : steps) {
      wire::Step part;
      size_t values = 0;
      for (wire::Progress& progress : step.progress) {
        if (values >= kValuesInMessage) {
          network.send(front, wire::ToFront(std::exchange(part, {})));
          values = 0;
        }
        values += progress.values.size();
        part.progress.push_back(std::move(progress));
      }
      network.send(front, wire::ToFront(std::move(part)));
    }
  }

  void give_back(wire::Ending why) {
    Steps steps;
    while (!requests_.empty()) {
      const auto& [id, served] = *requests_.begin();
      steps[served.front].progress.push_back(
          {.request = served.request, .attempt = served.attempt, .ending = why});
      cancel(id);
    }
    send(steps);
  }

  void stepped(const EngineEvents& events, const EngineStats& stats) {
    stats_ = stats;
    bool load_changed = false;
    Steps steps;
    for (const RequestUpdate& update : events.updates) {
      const auto found = requests_.find(update.id);
      if (found == requests_.end()) continue;
      Served& served = found->second;
      steps[served.front].progress.push_back(to_progress(served.request, served.attempt, update));
      load_changed |= !std::exchange(served.running, true) || update.finish != FinishReason::none;
      if (update.finish != FinishReason::none) erase(update.id);
    }
    track_adapters(events);
    // First, so that a client's next request is placed with this one known to be over.
    if (load_changed || !changes_.empty()) report();
    send(steps);
    for (const std::string& content : events.wanted_adapters) fetch(content, /*only_if_held=*/false);
    for (const std::string& content : events.welcome_adapters) fetch(content, /*only_if_held=*/true);
  }

  void track_adapters(const EngineEvents& events) {
    for (const std::string& content : events.loaded_adapters) {
      spdlog::debug("adapter {} is now in the pool", content);
      resident_.insert(content);
      changes_.push_back({content, true});
    }
    for (const std::string& content : events.evicted_adapters) {
      resident_.erase(content);
      changes_.push_back({content, false});
    }
  }

  void fetch(const std::string& content, bool only_if_held) {
    const auto user =
        std::ranges::find_if(requests_, [&](const auto& each) { return each.second.content == content; });
    const std::string name = user == requests_.end() ? "" : user->second.name;
    const WantPack wanted{
        content,
        name,
        here<PackPointer>(std::bind_front(&Worker::provide, this, content, name, only_if_held)),
        settings_.direct_transfers ? engine_ : nullptr,
        only_if_held,
        user == requests_.end() ? Share() : user->second.share};
    settings_.cache->post([cache = settings_.cache, wanted] { cache->want(wanted); });
  }

  void provide(const std::string& content, const std::string& name, bool only_if_held,
               Result<PackPointer> pack) {
    if (pack.ok()) labels_.put(content, {content, name, pack.value()->tiles.size()});
    command([=](Engine& engine) mutable {
      if (pack.ok()) return engine.provide_adapter(content, pack.value());
      if (only_if_held) return engine.decline_adapter(content);
      engine.fail_adapter(content, to_error(pack.failure()));
    });
  }

  void refresh_stats(Task then) {
    const auto take = here<EngineStats>([this, then = std::move(then)](Result<EngineStats> stats) {
      if (engine_) stats_ = stats.value();
      then();
    });
    command([take](const Engine& engine) { take(engine.stats()); });
  }

  void tick() {
    // Peers can't notice an engine that hangs, since heartbeats go on.
    if (time_in_step() > settings_.step_timeout) {
      failed(fmt::format("a step on {} has run for more than {} s", device().options().device,
                         Seconds(settings_.step_timeout).count()));
    }
    if (group_) group_->tick();
    if (engine_ && !std::exchange(refreshing_, true)) refresh_stats([this] { refreshing_ = false; });
    report();
  }

  void report_soon() {
    if (!std::exchange(report_due_, true)) post([this] { report(); });
  }

  void report() {
    report_due_ = false;
    wire::WorkerReport report{.slot = settings_.slot, .changes = std::exchange(changes_, {})};
    if (!network.connected(wire::kHead)) return;
    for (const auto& [id, served] : requests_) {
      ++(served.running ? report.running : report.waiting);
      if (served.running) continue;
      report.queued_tokens += served.tokens;
      if (report.waiting == 1) report.longest_wait = Seconds(now() - served.since).count();
    }
    report.pool_pressure = float(stats_.kv_pages) / std::max(1, stats_.total_pages);
    network.send(wire::kHead, wire::ToScheduler(std::move(report)));
  }

  client::WorkerStatus status(const wire::StatusQuery& query) const {
    const MemoryPlan& plan = device().plan();
    const kernels::Shard shard = device().options().shard;
    const auto bytes = [&](int pages) { return pages * plan.page_bytes; };
    const int pages = engine_ ? stats_.total_pages : plan.pages;
    client::WorkerStatus status{
        .device = device().options().device,
        .progressing = (!group_ || group_->formed()) && time_in_step() < settings_.step_timeout / 5,
        .running = stats_.running,
        .waiting = stats_.waiting,
        .queued_tokens = stats_.queued_tokens,
        .max_context = plan.max_context,
        .max_running = device().limits().slices,
        .weight_bytes = plan.weight_bytes,
        .pool = {bytes(pages), bytes(engine_ ? stats_.free_pages : pages), bytes(stats_.kv_pages),
                 bytes(stats_.cached_pages), bytes(stats_.adapter_pages), plan.page_bytes,
                 static_cast<uint64_t>(plan.tokens())},
        .adapters_resident = stats_.adapters_resident,
        .completed = stats_.completed,
        .steps = stats_.steps,
        .preemptions = stats_.preemptions,
        .prompt_tokens = stats_.prompt_tokens,
        .cached_prompt_tokens = stats_.cached_prompt_tokens,
        .generated_tokens = stats_.generated_tokens,
        .adapter_hits = stats_.adapter_hits,
        .adapter_misses = stats_.adapter_misses,
        .most_adapters_in_step = stats_.most_adapters_in_step,
        .workspace_bytes = plan.workspace_bytes,
        .graph_bytes = plan.graph_bytes,
        .group = settings_.group,
        .shard = shard.index,
        .shards = shard.count,
        .bytes_from_leader = shard.index > 0 ? device().adapter_bytes_copied() : 0};
    // Those that came since the last step wait too.
    status.waiting = std::max<int>(status.waiting, std::ssize(requests_) - status.running);

    std::set<std::string> running, waiting;
    for (const auto& [id, served] : requests_) {
      if (!served.content.empty()) (served.running ? running : waiting).insert(served.name);
    }
    status.running_adapters.assign(running.begin(), running.end());
    status.waiting_adapters.assign(waiting.begin(), waiting.end());
    for (const std::string& content : resident_) {
      if (!wire::lists(query, content)) continue;
      const client::HeldAdapter* label = labels_.peek(content);
      status.adapters.push_back(label ? *label : client::HeldAdapter{content});
    }
    return status;
  }

  WorkerSettings settings_;
  RequestId last_id_ = 0;
  std::map<RequestId, Served> requests_;  // the oldest first
  std::map<std::pair<std::string, uint64_t>, RequestId> ids_;
  Instant handing_over_until_;

  EngineStats stats_;
  bool refreshing_ = false;
  bool report_due_ = false;
  std::set<std::string> resident_;
  std::vector<wire::Change> changes_;  // since the last report
  Lru<client::HeldAdapter> labels_{65536};
  Grammars grammars_{*this, settings_.grammar_command};

  int engines_given_up_ = 0;
  std::shared_ptr<EngineThread> engine_;
  std::optional<ShardGroup> group_;  // ends first, which frees an engine that waits for a shard
};

}  // namespace

std::unique_ptr<Recipient<wire::WorkerMessage>> start_worker(Network& network, WorkerSettings settings) {
  return std::make_unique<Worker>(network, std::move(settings));
}

}  // namespace troupe
