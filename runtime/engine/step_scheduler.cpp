#include "runtime/engine/step_scheduler.h"

#include <unordered_set>

#include "runtime/engine/delivery.h"

namespace troupe {
namespace {

// How far down the queue adapters are fetched ahead. Each holds a pack in the node's RAM meanwhile.
constexpr size_t kPrefetchAdapters = 32;
constexpr int kPrefetchRequests = 256;

struct PoolTooSmall : Error {
  using Error::Error;
};

bool adapter_ready(const Sequence& sequence) {
  return sequence.adapter == nullptr || sequence.adapter->place == AdapterEntry::Place::resident;
}

bool adapter_at_hand(const Sequence& sequence) {
  return sequence.adapter == nullptr || sequence.adapter->at_hand();
}

}  // namespace

StepScheduler::StepScheduler(const SchedulerOptions& options)
    : options_(options),
      pool_(options.pages, [this](const std::string& content) { adapters_.on_eviction(content); }),
      adapters_(pool_, options.page_bytes, events_),
      queue_(options.limits.tokens),
      batch_(pool_, adapters_, queue_, options.prefix_cache) {}

void StepScheduler::submit(EngineRequest request) {
  may_schedule_ = true;
  cancel(request.id);
  try {
    // An adapter's vocabulary is known only once it is at hand.
    check_request(request, options_.vocab + (request.adapter.empty() ? 0 : kernels::kMaxAddedTokens),
                  options_.max_context);
  } catch (const Error& error) {
    events_.updates.push_back({.id = request.id, .finish = FinishReason::failed, .error = error});
    return;
  }
  ++arrivals_;
  Sequence arrived(std::move(request), arrivals_, options_.max_context, layout_);
  Sequence& sequence = sequences_.emplace(arrivals_, std::move(arrived)).first->second;
  live_[sequence.request.id] = &sequence;
  queue_.update(sequence);
  if (sequence.next_to_deliver == sequence.end) {
    events_.updates.push_back({.id = sequence.request.id, .finish = FinishReason::length});
    ++counts_.completed;
    return end(sequence);
  }
  if (sequence.request.adapter.empty()) return;
  sequence.adapter = &adapters_.add_request(sequence.request.adapter);
  ++(sequence.adapter->in_pool() ? counts_.adapter_hits : counts_.adapter_misses);
}

void StepScheduler::cancel(RequestId id) {
  const auto found = live_.find(id);
  if (found == live_.end()) return;
  end(*found->second);
  std::erase_if(events_.updates, [&](const RequestUpdate& update) { return update.id == id; });
}

void StepScheduler::provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack) {
  adapters_.provide(content, std::move(pack));
  may_schedule_ = true;
}

void StepScheduler::decline_adapter(const std::string& content) {
  adapters_.decline(content);
  may_schedule_ = true;
}

void StepScheduler::fail_adapter(const std::string& content, const Error& error) {
  for (auto walk = queue_.walk(); const auto* turn = walk.next();) {
    Sequence& sequence = *turn->item;
    if (sequence.request.adapter == content && !adapter_at_hand(sequence)) fail(sequence, error);
  }
}

void StepScheduler::forget_adapter(const std::string& content) {
  adapters_.forget(content);
  speculator_.forget(content);
  may_schedule_ = true;
}

std::vector<PageId> StepScheduler::lend_pages(const std::string& content, size_t bytes) {
  const int pages = adapters_.pages_for_tiles(bytes);
  if (pages > spare_pages()) return {};
  return adapters_.lend_pages(content, pages);
}

void StepScheduler::mark_landed(const std::string& content, kernels::PackDirectory directory,
                                std::vector<TokenId> invocation) {
  adapters_.mark_landed(content, std::move(directory), std::move(invocation));
  may_schedule_ = true;
}

void StepScheduler::return_pages(const std::string& content) {
  adapters_.return_pages(content);
  may_schedule_ = true;
}

std::optional<kernels::StepPlan> StepScheduler::schedule(std::chrono::steady_clock::time_point deadline) {
  may_schedule_ = false;
  const auto needs_its_token = [](const Sequence* sequence) {
    return Speculator::needs_its_token(*sequence);
  };
  if (!in_flight_.empty() && std::ranges::any_of(batch_.running(), needs_its_token)) return std::nullopt;
  // These three may preempt. No step may refer to their victim, so they may wait for the pipeline to drain.
  if (!make_room_to_grow() || !yield_to_fairer_request() || !yield_to_urgent_request()) return std::nullopt;

  kernels::StepLimits budget = options_.limits;
  std::vector<Work> work;
  // Decodes come first, so that a long prompt doesn't stall the streams.
  for (Sequence* sequence : batch_.running()) {
    if (sequence->mask_is_late) {
      sequence->mask_is_late = !sequence->request.guide->wait({});
    } else {
      Speculator::await_draft(*sequence, deadline, batch_.running().size() == 1);
    }
    if (!sequence->queued()) give_work(*sequence, budget, work);
  }
  give_turns(budget, work);
  prefetch();
  if (work.empty()) return std::nullopt;
  speculator_.add_drafts(work, budget, in_flight_.empty(), batch_);

  kernels::StepPlan plan = make_plan(work, pool_, options_.vocab);
  for (const Work& part : work) {
    if (part.sequence->queued()) queue_.update(*part.sequence);
    if (part.draft.size() > 0) queue_.charge(*part.sequence, part.draft.size());
    counts_.drafted_tokens += part.draft.size();
  }
  const bool has_base = plan.segments.empty() || plan.segments.front().first_token > 0;
  counts_.most_adapters_in_step =
      std::max(counts_.most_adapters_in_step, static_cast<int>(plan.segments.size()) + (has_base ? 1 : 0));
  ++counts_.steps;
  in_flight_.push_back(std::move(work));
  return plan;
}

Guide* StepScheduler::late_guide() const {
  const auto late = std::ranges::find_if(batch_.running(), &Sequence::mask_is_late);
  return late == batch_.running().end() ? nullptr : (*late)->request.guide.get();
}

bool StepScheduler::make_room_to_grow() {
  for (size_t i = 0; i < batch_.running().size();) {
    Sequence& sequence = *batch_.running()[i];
    // Past LongRoPE's threshold every position turns differently, so all KV is computed again.
    const bool stale = sequence.uncomputed() > 0 && needs_long_rope(sequence) != sequence.long_rope;
    if (!stale && batch_.try_grow(sequence)) {
      ++i;
    } else if (in_flight_.empty()) {
      preempt(stale ? sequence : victim_for_growth(batch_.running()));
      i = 0;
    } else {
      return false;
    }
  }
  return true;
}

// When the request whose turn it is finds the batch or the pool full, a tenant with more than its share gives
// way.
bool StepScheduler::yield_to_fairer_request() {
  while (blocked_ != nullptr) {
    Sequence* victim = victim_for(*blocked_, shortage(), batch_.running());
    if (victim == nullptr || !adapter_at_hand(*blocked_)) break;
    if (!in_flight_.empty()) return false;
    if (admit(*blocked_) != Admission::no_room) break;
    preempt(*victim);
    if (admit(*blocked_) != Admission::no_room) break;
  }
  blocked_ = nullptr;
  return true;
}

// A request may take the place of a less urgent one of its own tenant without waiting for its turn.
bool StepScheduler::yield_to_urgent_request() {
  Sequence* victim = urgent_ ? own_victim_for(*urgent_, shortage(), batch_.running()) : nullptr;
  if (victim != nullptr && adapter_at_hand(*urgent_)) {
    if (!in_flight_.empty()) return false;
    preempt(*victim);
    admit(*urgent_);
  }
  urgent_ = nullptr;
  return true;
}

void StepScheduler::give_work(Sequence& sequence, kernels::StepLimits& budget, std::vector<Work>& work) {
  const Work part = take_work(sequence, budget);
  if (part.tokens == 0) return;
  queue_.charge(sequence, part.tokens);
  work.push_back(part);
}

// Whether a request may overtake `blocked_`, whose turn it is. While that waits for pages, only a tenant that
// holds fewer may. So a large request can't starve, and a tenant that has filled the pool holds up no other.
bool StepScheduler::may_enter(const Sequence& sequence) const {
  if (blocked_ == nullptr) return true;
  if (!batch_is_full()) return holds_fewer_pages(sequence, *blocked_, batch_.running());
  // If `blocked_` can preempt nobody, it must not hold up a request that can take a third tenant's place.
  const Sequence* victim = victim_for(sequence, Shortage::places, batch_.running());
  return victim != nullptr && victim->share.tenant != blocked_->share.tenant &&
         !victim_for(*blocked_, Shortage::places, batch_.running());
}

void StepScheduler::give_turns(kernels::StepLimits& budget, std::vector<Work>& work) {
  pool_has_room_ = true;
  for (auto walk = queue_.walk(); const auto* turn = walk.next();) {
    // With a full batch the walk goes on even without a budget, to find a request that may preempt another.
    if ((budget.tokens == 0 || budget.samples == 0) && !batch_is_full()) return;
    Sequence& sequence = *turn->item;
    Admission admission = Admission::done;
    if (sequence.state == Sequence::State::waiting) {
      if (!adapter_at_hand(sequence)) {
        admission = Admission::passed_over;
      } else if (may_enter(sequence)) {
        admission = admit(sequence);
        if (admission == Admission::no_room) blocked_ = &sequence;
      } else {
        admission = Admission::no_room;
        if (!urgent_ && own_victim_for(sequence, shortage(), batch_.running())) urgent_ = &sequence;
      }
    }

    if (admission == Admission::no_room) {
      pool_has_room_ = batch_is_full();
      walk.leave_line();
    } else if (admission == Admission::done && adapter_ready(sequence)) {
      give_work(sequence, budget, work);
    } else {
      walk.pass_over();
    }
  }
  if (blocked_ == nullptr && budget.tokens > 0 && budget.samples > 0) queue_.forgive();
}

StepScheduler::Admission StepScheduler::admit(Sequence& sequence) {
  if (!adapter_at_hand(sequence)) return Admission::passed_over;
  try {
    check_against_adapter(sequence);
  } catch (const Error& error) {
    fail(sequence, error);
    events_.updates.back().needs_larger_pool = dynamic_cast<const PoolTooSmall*>(&error) != nullptr;
    return Admission::passed_over;
  }
  sequence.use_long_rope(needs_long_rope(sequence));
  if (batch_is_full() || !batch_.try_admit(sequence)) return Admission::no_room;
  if (!sequence.cached_tokens) {
    sequence.cached_tokens = std::min(sequence.launched, sequence.request.prompt_length);
    counts_.prompt_tokens += sequence.request.prompt_length;
    counts_.cached_prompt_tokens += *sequence.cached_tokens;
    // The guide starts only now, so that the batch bounds how many are at work. It compiles during prefill.
    const EngineRequest& request = sequence.request;
    if (request.guide) request.guide->advance(std::span(request.tokens).subspan(request.prompt_length), {});
  }
  return Admission::done;
}

void StepScheduler::check_against_adapter(Sequence& sequence) const {
  if (sequence.adapter == nullptr || std::exchange(sequence.checked, true)) return;
  const AdapterEntry& adapter = *sequence.adapter;
  check_output(sequence.request.output, adapter.labels() > 0);
  sequence.find_adapter_start();
  // Tokens before an aLoRA adapter's start meet the base's tables.
  const int vocab = sequence.adapter_start > 0 ? std::min(adapter.directory.vocab, options_.vocab)
                                               : adapter.directory.vocab;
  check_request(sequence.request, vocab, options_.max_context);

  const int longest = layout_.longest_in(pool_.size() - adapter.pages, options_.max_context) + 1;
  // A request that runs to the end of the context ends with the pool instead.
  if (sequence.end == options_.max_context && sequence.known() < longest)
    sequence.end = std::min(sequence.end, longest);
  if (sequence.end > longest) {
    throw PoolTooSmall(ErrorKind::invalid,
                       fmt::format("the request can't fit: its adapter takes {} pages and its {} tokens {}, "
                                   "but the pool has {}, of {} bytes each; raise `pool`",
                                   adapter.pages, sequence.end, layout_.pages_of(sequence.end - 1),
                                   pool_.size(), options_.page_bytes));
  }
}

// Asks for the adapters of the next requests in turn, and copies them while the pool has plenty of room.
// While those are on their way, later ones that need no fetch may overtake them.
void StepScheduler::prefetch() {
  std::unordered_set<const AdapterEntry*> seen;
  size_t outside_pool = 0;
  size_t in_hand = 0;  // or about to be
  int spare = spare_pages();
  auto walk = queue_.walk_by_count();
  for (int visited = 0; visited < kPrefetchRequests && in_hand < kPrefetchAdapters;) {
    const auto* turn = walk.next();
    if (turn == nullptr) break;
    const Sequence* sequence = turn->item;
    if (sequence->state != Sequence::State::waiting) continue;
    AdapterEntry* adapter = sequence->adapter;
    if (adapter_at_hand(*sequence)) ++visited;
    if (adapter == nullptr || !seen.insert(adapter).second) continue;
    if (!adapter->in_pool() && ++outside_pool <= kPrefetchAdapters) adapters_.ask_for(*adapter);
    if (adapters_.welcome(*adapter) || adapter->place == AdapterEntry::Place::in_hand) ++in_hand;
    if (!adapter->at_hand() || (spare -= adapter->pages) < 0) continue;
    if (adapter->in_pool()) {
      pool_.pin(adapter->content);  // makes it the last to be evicted
      pool_.unpin(adapter->content);
    } else {
      adapters_.start_copy(*adapter);
    }
  }
}

void StepScheduler::preempt(Sequence& sequence) {
  batch_.preempt(sequence);
  ++counts_.preemptions;
}

bool StepScheduler::needs_long_rope(const Sequence& sequence) const {
  return options_.long_rope_after > 0 && sequence.length() > options_.long_rope_after;
}

void StepScheduler::commit(std::span<const kernels::SampleResult> results) {
  const std::vector<Work> work = std::move(in_flight_.front());
  in_flight_.pop_front();
  may_schedule_ = true;
  for (const Work& part : work) {
    Sequence& sequence = *part.sequence;
    batch_.take_back_state(sequence, part.left_state, part.tokens > 0 ? part.first_position : 0);
    if (sequence.state == Sequence::State::running)
      deliver(part, verified_results(part, results.subspan(part.first_sample, part.samples)));
    if (--sequence.steps_in_flight > 0 || sequence.state != Sequence::State::ended) continue;
    batch_.release(sequence);
    destroy(sequence);
  }
}

void StepScheduler::deliver(const Work& work, std::span<const kernels::SampleResult> results) {
  Sequence& sequence = *work.sequence;
  EngineRequest& request = sequence.request;
  if (sequence.dead_end) return fail(sequence, *sequence.dead_end);
  if (!std::ranges::all_of(results, is_finite)) {
    return fail(
        sequence,
        Error(ErrorKind::invalid,
              "the model's output is not finite: the adapter's or the base's weights overflow", "model"));
  }
  if (results.empty()) return batch_.advance(sequence, work.computed_with(0));

  const int known_before = sequence.known();
  RequestUpdate update = take_results(work, results);
  batch_.advance(sequence, work.computed_with(results.size()));
  const std::span generated = std::span(request.tokens).subspan(known_before);
  counts_.generated_tokens += generated.size();
  counts_.accepted_tokens += std::ranges::count_if(update.tokens, &ScoredToken::drafted);
  if (update.finish != FinishReason::none) {
    ++counts_.completed;
    end(sequence);
  } else if (!generated.empty()) {
    const Lookahead ahead = speculator_.guess(sequence);
    if (request.guide) request.guide->advance(generated, ahead);
  }
  events_.updates.push_back(std::move(update));
}

void StepScheduler::fail(Sequence& sequence, const Error& error) {
  events_.updates.push_back({.id = sequence.request.id, .finish = FinishReason::failed, .error = error});
  end(sequence);
}

void StepScheduler::end(Sequence& sequence) {
  may_schedule_ = true;
  live_.erase(sequence.request.id);
  if (blocked_ == &sequence) blocked_ = nullptr;
  if (urgent_ == &sequence) urgent_ = nullptr;
  const bool ran = std::exchange(sequence.state, Sequence::State::ended) == Sequence::State::running;
  queue_.update(sequence);
  if (ran) {
    speculator_.remember(sequence);  // also if it was cancelled, as at a stop string
    batch_.remove(sequence);
    if (sequence.steps_in_flight > 0) return;  // commit does the rest
    batch_.release(sequence);
  }
  destroy(sequence);
}

void StepScheduler::destroy(Sequence& sequence) {
  if (sequence.adapter != nullptr) adapters_.remove_request(*sequence.adapter);
  sequences_.erase(uint64_t{sequence.arrival});
}

EngineStats StepScheduler::stats() const {
  EngineStats stats = counts_;
  stats.running = static_cast<int>(batch_.running().size());
  stats.waiting = queue_.size();
  stats.queued_tokens = queue_.tokens();
  for (const Sequence* sequence : batch_.running())
    stats.queued_tokens += std::max(sequence->request.prompt_length - sequence->launched, 0);
  const PoolUse use = pool_.use();
  stats.total_pages = pool_.size();
  stats.free_pages = use.free;
  stats.kv_pages = use.kv;
  stats.cached_pages = use.cached;
  stats.adapter_pages = use.adapter;
  stats.adapters_resident = pool_.adapters();
  return stats;
}

void StepScheduler::audit_if_idle() const {
  if (!sequences_.empty() || copying() || adapters_.lending()) return;
  pool_.audit();
  if (pool_.available() != pool_.size()) {
    troupe::fail(ErrorKind::internal, "{} pages are held with no request left",
                 pool_.size() - pool_.available());
  }
}

}  // namespace troupe
