#include <rapidcheck.h>

#include <catch2/catch.hpp>

#include "tests/engine/toy_device.h"
#include "tests/support/random_drafts.h"

namespace troupe::test {
namespace {

// From `lowest` to `highest`, evenly, whatever size RapidCheck has reached.
int pick(int lowest, int highest) { return *rc::gen::resize(100, rc::gen::inRange(lowest, highest + 1)); }
bool one_in(int count) { return pick(1, count) == count; }

ToyDevice random_device(int pages, const std::vector<int>& windows = {0}, int state_pages = 0) {
  const int slices = pick(1, 6);
  return {pages,
          {.tokens = slices + pick(0, 40), .slices = slices, .samples = slices + pick(0, 12)},
          pick(1, 2),
          one_in(4) ? pick(8, 50) : 0,
          windows,
          state_pages,
          {one_in(4) ? 0.0 : 30.0, state_pages > 0}};
}

std::string random_adapter() { return std::string(1, static_cast<char>('a' + pick(0, 4))); }

void add_adapters(ToyDevice& device, int largest) {
  for (const char* name : {"a", "b", "c", "d", "e"}) device.adapters[name] = {pick(1, largest), one_in(3)};
}

// Allows everything, but is ready only at every few askings.
class SlowGuide final : public Guide {
 public:
  explicit SlowGuide(int period) : period_(period) {}

  void advance(std::span<const TokenId>, const Lookahead& ahead) override {
    ready_ = false;
    draft_ = ahead.proposal;
    draft_.resize(std::min<size_t>(draft_.size(), ahead.most));
  }
  std::vector<TokenId> draft() override { return draft_; }
  bool wait(std::chrono::steady_clock::time_point) override { return ready_ |= ++askings_ % period_ < 2; }
  bool fill(int, std::span<kernels::MaskWord> mask) override {
    std::ranges::fill(mask, ~0U);
    return true;
  }

 private:
  int period_;
  int askings_ = 0;
  bool ready_ = false;
  std::vector<TokenId> draft_;
};

// Prompts are nearly alike, so that prefixes are shared wherever they may be.
EngineRequest random_request(RequestId id) {
  EngineRequest request = toy_request(id, pick(1, 60), pick(0, 40), one_in(4) ? "" : random_adapter());
  if (one_in(2)) request.tokens[pick(0, request.prompt_length - 1)] = kInvocation;
  if (one_in(5)) request.tokens.insert(request.tokens.end(), pick(1, 8), 3);  // resumed
  if (one_in(3)) request.stop_tokens = {pick(0, kToyVocab - 1)};
  if (one_in(3)) request.sampling.frequency_penalty = 1;
  request.score_prompt = one_in(4);
  if (one_in(4)) request.guide = std::make_shared<SlowGuide>(pick(2, 5));
  request.tenant = std::to_string(pick(1, 3));
  request.tenant_weight = request.tenant == "3" ? 2 : 1;
  request.priority = pick(-1, 1);
  return request;
}

void give_drafts(const ToyDevice& device, EngineRequest& request) {
  std::vector<TokenId> whole = request.tokens;
  for (const auto& [position, token] : device.expected(request).tokens) {
    if (position == std::ssize(whole)) whole.push_back(token);
  }
  request.draft_source = std::make_shared<RandomDrafts>(whole, kToyVocab, pick(0, 999));
}

void require_right(const ToyDevice& device, const EngineRequest& request) {
  const ToyAnswer& answer = device.answers.at(request.id);
  const ToyAnswer expected = device.expected(request);
  RC_ASSERT(answer.tokens == expected.tokens);
  RC_ASSERT(answer.logprobs == expected.logprobs);
  RC_ASSERT(answer.finish == expected.finish);
}

TEST_CASE("in any order of events every request ends with its own answer, and no page leaks") {
  CHECK(rc::check([] {
    std::vector<int> windows = {one_in(4) ? pick(1, 40) : 0};
    while (windows.size() < 3 && one_in(2)) windows.push_back(pick(1, 40));
    const int state_pages = one_in(2) ? pick(1, 3) : 0;
    const int pages = pick(8, 24) * std::ssize(windows) + state_pages * pick(2, 8);
    ToyDevice device = random_device(pages, windows, state_pages);
    StepScheduler& scheduler = device.scheduler();
    add_adapters(device, 5);
    std::map<RequestId, EngineRequest> requests;

    for (int event = pick(1, 400); event > 0; --event) {
      const int kind = pick(0, 49);
      if (kind < 5) {
        EngineRequest& request = requests[event] = random_request(event);
        if (one_in(2)) give_drafts(device, request);
        scheduler.submit(request);
      } else if (kind < 6 && !requests.empty()) {
        scheduler.cancel(
            requests.extract(std::next(requests.begin(), pick(0, std::ssize(requests) - 1))).key());
      } else if (kind < 7) {
        scheduler.forget_adapter(random_adapter());
      } else if (kind < 8 && !device.wanted.empty()) {
        scheduler.fail_adapter(device.wanted.extract(device.wanted.begin()).value(),
                               Error(ErrorKind::unavailable, "lost"));
      } else if (kind < 14 && !device.wanted.empty()) {
        device.provide(std::string(*device.wanted.rbegin()));
      } else if (kind < 19) {
        device.finish_copies();
      } else if (kind < 28) {
        device.advance_transfer(random_adapter());
      } else if (kind < 29) {
        device.end_transfer(random_adapter());
      } else if (scheduler.busy()) {
        device.step();
      }
      scheduler.audit_if_idle();
      const EngineStats stats = scheduler.stats();
      RC_ASSERT(stats.free_pages + stats.kv_pages + stats.cached_pages + stats.adapter_pages == pages);
    }
    RC_ASSERT(device.run_until_idle());

    for (const auto& [id, request] : requests) {
      const std::string& error = device.answers.at(id).error;
      if (error.empty()) {
        require_right(device, request);
      } else if (error != "lost") {
        RC_ASSERT(device.layout().pages_of(std::ssize(request.tokens) + request.max_new_tokens - 1) +
                      device.adapters.at(request.adapter).pages >
                  pages);
      }
    }
    scheduler.audit_if_idle();
    for (const auto& [name, adapter] : device.adapters) scheduler.forget_adapter(name);
    const EngineStats stats = scheduler.stats();
    RC_ASSERT(stats.running + stats.waiting + stats.queued_tokens + stats.kv_pages + stats.adapter_pages ==
              0);
  }));
}

TEST_CASE("a request that needs the whole pool finishes under an endless flood of small, warm ones") {
  CHECK(rc::check([] {
    const int pages = pick(6, 16);
    ToyDevice device = random_device(pages);
    add_adapters(device, 2);
    device.adapters["cold"] = {pick(1, pages - 3)};
    const int tokens = (pages - device.adapters["cold"].pages) * kernels::kPageTokens;
    const int prompt = pick(1, tokens - 1);
    EngineRequest large = toy_request(0, prompt, tokens - prompt, "cold");
    large.tenant = one_in(2) ? "another" : "";

    RequestId next = 1;
    for (int step = 0; device.answers[0].finish == FinishReason::none; ++step) {
      RC_ASSERT(step < 3000);
      while (device.scheduler().stats().waiting < 8) {
        device.scheduler().submit(toy_request(next, 1 + static_cast<int>(next % 20),
                                              1 + static_cast<int>(next % 7), next % 2 == 0 ? "a" : ""));
        ++next;
      }
      if (step == 10) device.scheduler().submit(large);
      device.step_eagerly();
    }
    require_right(device, large);
  }));
}

}  // namespace
}  // namespace troupe::test
