#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "runtime/engine/batch.h"
#include "runtime/engine/planning.h"
#include "runtime/engine/speculator.h"
#include "runtime/engine/victims.h"

namespace troupe {

struct SchedulerOptions {
  kernels::StepLimits limits;  // `slices` is also the most requests in the batch
  int pages = 0;
  size_t page_bytes = 0;
  int max_context = 0;  // at most what fits the pool
  int vocab = 0;
  int long_rope_after = 0;
  bool prefix_cache = true;
  std::vector<int> cache_windows = {0};
  int state_pages = 0;
  StepCosts costs;
};

// Decides what each step does. It touches no device: its owner runs the plans and the copies, and reports
// back. The methods that Engine also has mean the same here.
class StepScheduler {
 public:
  explicit StepScheduler(const SchedulerOptions& options);

  void submit(EngineRequest request);
  void cancel(RequestId id);
  void provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack);
  void decline_adapter(const std::string& content);
  void fail_adapter(const std::string& content, const Error& error);
  void forget_adapter(const std::string& content);
  std::vector<PageId> lend_pages(const std::string& content, size_t bytes);
  void mark_landed(const std::string& content, kernels::PackDirectory directory,
                   std::vector<TokenId> invocation);
  void return_pages(const std::string& content);

  // The next step, if anything can run. At most one earlier step may be uncommitted. Guides that are
  // drafting are waited for until the deadline.
  std::optional<kernels::StepPlan> schedule(std::chrono::steady_clock::time_point deadline = {});
  // For a step that awaits masks, once it is the only one in flight.
  std::vector<kernels::MaskWord> make_masks(std::chrono::steady_clock::time_point deadline = {}) {
    return masks_for(in_flight_.back(), deadline);
  }
  // The guide of a request that sits out the steps, or null.
  Guide* late_guide() const;
  // Takes in the results of the oldest step in flight.
  void commit(std::span<const kernels::SampleResult> results);

  // To be started in this order.
  std::vector<PackCopy> take_copies() { return adapters_.take_copies(); }
  // `total` counts all finished copies so far.
  void finish_copies(uint64_t total) { may_schedule_ |= adapters_.finish_copies(total); }
  bool copying() const { return adapters_.copying(); }

  bool busy() const { return may_schedule_ || !in_flight_.empty() || copying() || late_guide(); }
  EngineEvents take_events() { return std::exchange(events_, {}); }
  EngineStats stats() const;
  // With no request left, throws unless every page is accounted for and none is held.
  void audit_if_idle() const;

 private:
  enum class Admission { done, passed_over, no_room };

  bool make_room_to_grow();
  void give_work(Sequence& sequence, kernels::StepLimits& budget, std::vector<Work>& work);
  void give_turns(kernels::StepLimits& budget, std::vector<Work>& work);
  Admission admit(Sequence& sequence);
  void check_against_adapter(Sequence& sequence) const;
  bool yield_to_fairer_request();
  bool yield_to_urgent_request();
  bool may_enter(const Sequence& sequence) const;
  void prefetch();
  bool batch_is_full() const { return std::ssize(batch_.running()) == options_.limits.slices; }
  Shortage shortage() const { return batch_is_full() ? Shortage::places : Shortage::pages; }
  int spare_pages() const { return pool_has_room_ ? pool_.available() / 2 : 0; }
  void preempt(Sequence& sequence);
  bool needs_long_rope(const Sequence& sequence) const;

  void deliver(const Work& work, std::span<const kernels::SampleResult> results);
  void fail(Sequence& sequence, const Error& error);
  void end(Sequence& sequence);
  void destroy(Sequence& sequence);

  SchedulerOptions options_;
  const CacheLayout layout_{options_.cache_windows, options_.limits.tokens, options_.state_pages};
  EngineEvents events_;
  EngineStats counts_;
  Pool pool_;
  AdapterTable adapters_;
  WaitQueue queue_;
  Batch batch_;
  Speculator speculator_{options_.costs, options_.limits, options_.vocab, options_.long_rope_after,
                         options_.prefix_cache};
  // By arrival. Ended ones stay while a step refers to them.
  std::unordered_map<uint64_t, Sequence> sequences_;
  std::unordered_map<RequestId, Sequence*> live_;
  std::deque<std::vector<Work>> in_flight_;
  Sequence* blocked_ = nullptr;  // the waiting request that last found no room
  Sequence* urgent_ = nullptr;   // one behind that, which outranks a running request of its own tenant
  bool pool_has_room_ = true;    // no request waits for pages
  uint64_t arrivals_ = 0;
  bool may_schedule_ = false;
};

}  // namespace troupe
