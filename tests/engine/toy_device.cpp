#include "tests/engine/toy_device.h"

#include "kernels/random.h"

namespace troupe::test {
namespace {

using kernels::kPageTokens;
using kernels::mix_bits;

constexpr size_t kToyPageBytes = 512;
constexpr uint64_t kHalfCopied = 1;

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

uint64_t toy_weights(const std::string& content) {
  return content.empty() ? 0 : std::hash<std::string>()(content);
}

uint64_t toy_kv(uint64_t earlier, TokenId token, uint64_t weights, bool long_rope) {
  return mix_bits(mix_bits(earlier + token) + weights + (long_rope ? 1 : 0));
}

// One cache group's KV in a row, and the sum of that which the next token sees.
class ToyWindow {
 public:
  ToyWindow(int window, int group) : window_(window), sum_(group) {}

  uint64_t sum() const { return sum_; }
  void push(uint64_t kv) {
    row_.push_back(kv);
    sum_ += kv;
    if (window_ != 0 && std::ssize(row_) >= window_) sum_ -= row_[row_.size() - window_];
  }

 private:
  int window_;
  uint64_t sum_;
  std::vector<uint64_t> row_;
};

// `history` stands for the penalties: the sum of the generated tokens.
TokenLogprob toy_choice(uint64_t kv, uint64_t history, TokenId forced) {
  return {forced >= 0 ? forced : static_cast<TokenId>(mix_bits(kv + history) % kToyVocab),
          -static_cast<float>(kv % 100000)};
}

}  // namespace

ToyDevice::ToyDevice(int pages, kernels::StepLimits limits, int depth, int long_rope_after,
                     const std::vector<int>& windows, int state_pages, StepCosts costs)
    : options_{.limits = limits,
               .pages = pages,
               .page_bytes = kToyPageBytes,
               .max_context = CacheLayout{windows, limits.tokens, state_pages}.longest_in(pages, 1 << 20),
               .vocab = kToyVocab,
               .long_rope_after = long_rope_after,
               .cache_windows = windows,
               .state_pages = state_pages,
               .costs = costs},
      scheduler_(options_),
      depth_(depth),
      pages_(pages) {}

void ToyDevice::step() {
  std::optional<kernels::StepPlan> plan = scheduler_.schedule();
  for (PackCopy& copy : scheduler_.take_copies()) {
    for (const PageId page : copy.pages) pages_.at(page).fill(kHalfCopied);
    copies_.push_back(std::move(copy));
  }
  const size_t keep = plan ? depth_ - 1 : 0;
  if (plan) {
    const kernels::StepLimits& limits = options_.limits;
    require(std::ssize(plan->tokens) <= limits.tokens && std::ssize(plan->slices) <= limits.slices &&
                std::ssize(plan->samples) <= limits.samples,
            "a plan is within the limits");
    std::set<const kernels::PackDirectory*> distinct;
    for (const auto& segment : plan->segments)
      require(distinct.insert(segment.directory).second, "an adapter has one segment");
    for (const auto& segment : plan->segments)
      require(adapter_in(*plan, segment.first_token) != kHalfCopied, "its copy is done");
    if (plan->awaits_masks()) {
      if (!plans_.empty()) run_oldest();
      scheduler_.make_masks();
    }
    plans_.push_back(std::move(*plan));
  }
  if (plans_.size() > keep) run_oldest();
  take_events();
}

void ToyDevice::run_oldest() {
  last_results_ = run(plans_.front());
  plans_.pop_front();
  scheduler_.commit(last_results_);
}

void ToyDevice::provide(const std::string& content) {
  wanted.erase(content);
  const ToyAdapter& adapter = adapters.at(content);
  const size_t bytes = adapter.pages * kToyPageBytes;
  auto pack = std::make_shared<Pack>();
  pack->storage = kernels::HostBytes(new std::byte[bytes]);
  const uint64_t weights = toy_weights(content);
  std::memcpy(pack->storage.get(), &weights, sizeof(weights));
  pack->tiles = {pack->storage.get(), bytes};
  pack->directory.vocab = kToyVocab;
  if (adapter.activated) pack->invocation = {kInvocation};
  scheduler_.provide_adapter(content, std::move(pack));
}

void ToyDevice::finish_copies() {
  for (const PackCopy& copy : std::exchange(copies_, {})) {
    uint64_t weights = 0;
    std::memcpy(&weights, copy.pack->tiles.data(), sizeof(weights));
    for (const PageId page : copy.pages) pages_[page].fill(weights);
    ++finished_copies_;
  }
  scheduler_.finish_copies(finished_copies_);
}

void ToyDevice::advance_transfer(const std::string& content) {
  const ToyAdapter& adapter = adapters.at(content);
  const auto found = transfers_.find(content);
  if (found == transfers_.end()) {
    const std::vector<PageId> pages = scheduler_.lend_pages(content, adapter.pages * kToyPageBytes);
    if (pages.empty()) return;
    wanted.erase(content);
    transfers_[content] = {pages};
    for (const PageId page : pages) pages_.at(page).fill(kHalfCopied);
  } else if (!std::exchange(found->second.landed, true)) {
    for (const PageId page : found->second.pages) pages_[page].fill(toy_weights(content));
    scheduler_.mark_landed(content, {.vocab = kToyVocab},
                           std::vector<TokenId>(adapter.activated ? 1 : 0, kInvocation));
  } else {
    end_transfer(content);
  }
}

void ToyDevice::end_transfer(const std::string& content) {
  if (const auto transfer = transfers_.extract(content)) {
    const uint64_t left_there = transfer.mapped().landed ? toy_weights(content) : kHalfCopied;
    for (const PageId page : transfer.mapped().pages)
      require(std::ranges::count(pages_[page], left_there) == kPageTokens, "lent pages go to nobody else");
  }
  scheduler_.return_pages(content);
}

void ToyDevice::step_eagerly() {
  step();
  while (!transfers_.empty()) end_transfer(std::string(transfers_.begin()->first));
  while (!wanted.empty()) provide(std::string(*wanted.begin()));
  finish_copies();
}

bool ToyDevice::run_until_idle() {
  for (int steps = 0; steps < 100000; ++steps) {
    if (!scheduler_.busy() && wanted.empty() && transfers_.empty()) return true;
    step_eagerly();
  }
  return false;
}

ToyAnswer ToyDevice::expected(const EngineRequest& request) const {
  std::vector<TokenId> tokens = request.tokens;
  int start = 0;
  if (!request.adapter.empty() && adapters.at(request.adapter).activated) {
    start = options_.max_context;
    for (int i = 0; i < request.prompt_length; ++i) start = tokens[i] == kInvocation ? i : start;
  }
  const int end = std::min(static_cast<int>(tokens.size()) + request.max_new_tokens, options_.max_context);
  ToyAnswer answer{.finish = FinishReason::length};
  for (int position = 1; position < end; ++position) {
    const bool known = position < std::ssize(tokens);
    if (known && !(request.score_prompt && position < request.prompt_length)) continue;
    const bool long_rope = options_.long_rope_after > 0 && std::ssize(tokens) > options_.long_rope_after;
    uint64_t kv = 0;
    for (int group = 0; group < layout().groups(); ++group) {
      ToyWindow seen(options_.cache_windows[group], group);
      for (int i = 0; i < position; ++i) {
        const uint64_t own =
            toy_kv(seen.sum(), tokens[i], i >= start ? toy_weights(request.adapter) : 0, long_rope);
        seen.push(own);
        if (i + 1 == position) kv += own;
      }
    }
    uint64_t state = 0;
    for (int i = 0; i < position && options_.state_pages > 0; ++i)
      state = toy_kv(state, tokens[i], i >= start ? toy_weights(request.adapter) : 0, long_rope);
    kv += state;
    uint64_t history = 0;
    for (int i = request.prompt_length; i < position && request.sampling.frequency_penalty != 0; ++i)
      history += tokens[i];
    const TokenLogprob choice = toy_choice(kv, history, known ? tokens[position] : -1);
    answer.tokens.emplace_back(position, choice.token);
    answer.logprobs.push_back(choice.logprob);
    if (known) continue;
    tokens.push_back(choice.token);
    if (std::ranges::count(request.stop_tokens, choice.token) == 0) continue;
    answer.finish = FinishReason::stop_token;
    break;
  }
  return answer;
}

std::vector<kernels::SampleResult> ToyDevice::run(const kernels::StepPlan& plan) {
  std::vector<TokenId> tokens = plan.tokens;
  for (TokenId& token : tokens)
    token = token >= 0 ? token : last_results_.at(kernels::pending_row(token)).chosen.token;

  std::vector<uint64_t> outputs(tokens.size());
  require(plan.cache_groups() == layout().groups(), "a plan has every cache group");
  for (int group = 0; group < plan.cache_groups(); ++group) {
    for (const kernels::SequenceSlice& slice : plan.slices_in(group)) {
      const int end = slice.first_position + slice.token_count;
      require(slice.skipped_pages + slice.page_count == pages_for(end), "a slice has its pages");
      ToyWindow seen(options_.cache_windows[group], group);
      for (int position = slice.skipped_pages * kPageTokens; position < end; ++position) {
        uint64_t& kv = pages_.at(plan.page_of(slice, position / kPageTokens))[position % kPageTokens];
        if (const int token = slice.first_token + position - slice.first_position; token >= slice.first_token)
          outputs[token] += kv = toy_kv(seen.sum(), tokens[token], adapter_in(plan, token), slice.long_rope);
        seen.push(kv);
      }
    }
  }
  if (options_.state_pages > 0) recur(plan, tokens, outputs);
  std::vector<kernels::SampleResult> results;
  for (const kernels::SampleRow& row : plan.samples) {
    uint64_t history = row.count_input ? tokens[row.token] : 0;
    for (const auto& adjustment :
         std::span(plan.adjustments).subspan(row.first_adjustment, row.adjustment_count)) {
      history += adjustment.token * adjustment.generated;
    }
    results.push_back({toy_choice(outputs[row.token], history, row.forced)});
  }
  return results;
}

void ToyDevice::recur(const kernels::StepPlan& plan, const std::vector<TokenId>& tokens,
                      std::vector<uint64_t>& outputs) {
  for (const kernels::SequenceSlice& slice : plan.slices) {
    const auto page = [&](int first, int index) -> auto& { return pages_.at(plan.pages.at(first + index)); };
    uint64_t state = slice.first_position == 0 ? 0 : page(slice.first_source_page, 0)[0];
    for (int index = 0; index < options_.state_pages && slice.first_position > 0; ++index)
      require(page(slice.first_source_page, index).back() == state + index, "a state's pages are whole");
    for (int i = 0, token = slice.first_token; i < slice.token_count; ++i, ++token) {
      outputs[token] += state = toy_kv(state, tokens[token], adapter_in(plan, token), slice.long_rope);
      for (int index = 0; index < options_.state_pages && i < slice.certain_count(); ++index)
        page(slice.first_state_page, index).fill(state + index);
    }
  }
}

uint64_t ToyDevice::adapter_in(const kernels::StepPlan& plan, int token) const {
  for (const kernels::AdapterSegment& segment : plan.segments) {
    if (token < segment.first_token || token >= segment.first_token + segment.token_count) continue;
    const uint64_t weights = pages_[plan.pages[segment.first_page]][0];
    for (const PageId page : std::span(plan.pages).subspan(segment.first_page, segment.page_count)) {
      require(std::ranges::count(pages_[page], weights) == kPageTokens, "an adapter's pages are whole");
    }
    return weights;
  }
  return 0;
}

void ToyDevice::take_events() {
  const EngineEvents events = scheduler_.take_events();
  wanted.insert(events.wanted_adapters.begin(), events.wanted_adapters.end());
  for (const RequestUpdate& update : events.updates) {
    ToyAnswer& answer = answers[update.id];
    require(answer.finish == FinishReason::none, "nothing follows a request's end");
    if (answer.tokens.empty()) answer.first_step = scheduler_.stats().steps;
    for (const ScoredToken& token : update.tokens) {
      answer.tokens.emplace_back(token.position, token.token);
      answer.logprobs.push_back(token.logprob);
    }
    answer.finish = update.finish;
    answer.cached_tokens = update.cached_tokens;
    if (update.error) answer.error = update.error->what();
  }
}

EngineRequest toy_request(RequestId id, int prompt_length, int new_tokens, std::string adapter) {
  EngineRequest request{
      .id = id, .prompt_length = prompt_length, .max_new_tokens = new_tokens, .adapter = std::move(adapter)};
  for (int i = 0; i < prompt_length; ++i) request.tokens.push_back(i % 5);
  return request;
}

}  // namespace troupe::test
