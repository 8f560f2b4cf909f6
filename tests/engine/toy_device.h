#pragma once

// A step scheduler with a toy model behind it. A token's "KV" is a hash of everything it depends on, kept in
// the pages that the plan names, so any wrong, shared or overwritten page changes the answer.

#include <deque>
#include <map>
#include <set>

#include "runtime/engine/step_scheduler.h"

namespace troupe::test {

inline constexpr int kToyVocab = 12;
inline constexpr TokenId kInvocation = 7;

struct ToyAdapter {
  int pages = 1;
  bool activated = false;  // aLoRA, from the last kInvocation on
};

struct ToyAnswer {
  std::vector<std::pair<int, TokenId>> tokens;  // with their positions
  std::vector<float> logprobs;
  FinishReason finish = FinishReason::none;
  std::string error;
  int cached_tokens = 0;
  uint64_t first_step = 0;  // that delivered a token
};

class ToyDevice {
 public:
  ToyDevice(int pages, kernels::StepLimits limits, int depth, int long_rope_after = 0,
            const std::vector<int>& windows = {0}, int state_pages = 0, StepCosts costs = {});

  CacheLayout layout() const {
    return {options_.cache_windows, options_.limits.tokens, options_.state_pages};
  }

  StepScheduler& scheduler() { return scheduler_; }
  std::map<std::string, ToyAdapter> adapters;
  std::map<RequestId, ToyAnswer> answers;
  std::set<std::string> wanted;

  // As Engine::step. A copy overwrites its pages at once and a step reads them as late as can be.
  void step();
  void provide(const std::string& content);
  void finish_copies();
  // Takes the transfer that fills this adapter's pages one stage on: borrowing them, landing, giving them
  // back.
  void advance_transfer(const std::string& content);
  void end_transfer(const std::string& content);
  // Steps, with every adapter provided and copied at once.
  void step_eagerly();
  // False if it is still busy after many steps.
  bool run_until_idle();

  // What the request would get alone, computed with no pages.
  ToyAnswer expected(const EngineRequest& request) const;

 private:
  struct Transfer {
    std::vector<PageId> pages;
    bool landed = false;
  };

  std::vector<kernels::SampleResult> run(const kernels::StepPlan& plan);
  void run_oldest();
  void recur(const kernels::StepPlan& plan, const std::vector<TokenId>& tokens,
             std::vector<uint64_t>& outputs);
  uint64_t adapter_in(const kernels::StepPlan& plan, int token) const;
  void take_events();

  SchedulerOptions options_;
  StepScheduler scheduler_;
  size_t depth_;
  std::vector<std::array<uint64_t, kernels::kPageTokens>> pages_;
  std::deque<kernels::StepPlan> plans_;
  std::vector<PackCopy> copies_;
  std::map<std::string, Transfer> transfers_;
  uint64_t finished_copies_ = 0;
  std::vector<kernels::SampleResult> last_results_;
};

EngineRequest toy_request(RequestId id, int prompt_length, int new_tokens, std::string adapter = "");

}  // namespace troupe::test
