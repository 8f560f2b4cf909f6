#include "runtime/guide/guides.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <map>
#include <set>
#include <thread>

#include "runtime/common/error.h"
#include "runtime/guide/answer_follower.h"
#include "runtime/policy/fair_queue.h"

namespace troupe {
namespace {

using SteadyClock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kTurn{10};
constexpr std::chrono::milliseconds kQuickTurn{2};
constexpr size_t kBytesOfBareProcess = 2 << 20;

struct GrammarKey {
  std::shared_ptr<VocabularyProcess> vocabulary;
  std::string tenant;
  std::string grammar;
  auto operator<=>(const GrammarKey&) const = default;
};

struct Following {
  int awaited = 0;  // masks that were ordered and have not come
  Frame last;
};

// All but `link`, which belongs to the thread whose turn it is, is under the pool's lock.
struct RunningGrammar {
  Share share;
  std::unique_ptr<GrammarProcessLink> link;
  std::map<uint64_t, Following> answers;
  std::string orders;
  size_t awaited = 0;
  SteadyClock::duration spent{};  // since its last mask
  size_t bytes = kBytesOfBareProcess;
  uint64_t last_used = 0;
  bool slow = false;     // its last turn took over kQuickTurn
  uint64_t arrival = 0;  // in the line
  bool in_line = false;  // or having its turn
  std::optional<Error> failure;
};
using GrammarPointer = std::shared_ptr<RunningGrammar>;

}  // namespace

class Guides::Pool {
 public:
  explicit Pool(GuideOptions options) : options(std::move(options)) {}

  void advance(GrammarPointer& grammar, uint64_t& answer, GrammarKey& key, const Share& share, Frame order) {
    const std::lock_guard lock(mutex);
    if (!grammar) {
      const auto [place, is_new] = grammars_.try_emplace(std::move(key));
      if (is_new) {
        place->second = std::make_shared<RunningGrammar>(RunningGrammar{share});
        place->second->link =
            std::make_unique<GrammarProcessLink>(place->first.vocabulary, place->first.grammar);
      }
      grammar = place->second;
      untidy_ |= is_new;
      answer = ++clock_;
    }
    ++grammar->answers[answer].awaited;
    ++grammar->awaited;
    order.answer = answer;
    grammar->orders += encode_frame(order);
    join_line(grammar);
  }

  void forget(RunningGrammar& grammar, uint64_t answer) {
    const std::lock_guard lock(mutex);
    grammar.answers.erase(answer);
    grammar.last_used = ++clock_;
    grammar.orders += encode_frame({.kind = Frame::Kind::forget, .answer = answer});  // with its next turn
    untidy_ = true;
    work_.notify_one();
  }

  void start() {
    for (int i = 0; i <= options.threads; ++i) threads_.emplace_back([this] { work(); });
  }

  void stop() {
    std::unique_lock lock(mutex);
    stopping_ = true;
    work_.notify_all();
    lock.unlock();
    for (std::thread& thread : threads_) thread.join();
    lock.lock();
    for (const auto& [key, grammar] : std::exchange(grammars_, {})) {
      grammar->failure = Error(ErrorKind::unavailable, "the worker is stopping");
      grammar->link.reset();
    }
    news.notify_all();
  }

  const GuideOptions options;
  std::mutex mutex;
  std::condition_variable news;

 private:
  // Within a tenant, quick ones go first.
  void join_line(const GrammarPointer& grammar) {
    if (grammar->failure || std::exchange(grammar->in_line, true)) return;
    line_.add(grammar->share, {grammar->slow, grammar->arrival = ++clock_}, grammar, 0);
    work_.notify_one();
  }

  // A turn can't be cut short, so neither the slow grammars nor one tenant's quick ones get the last thread.
  int& threads_like(const RunningGrammar& grammar) {
    return grammar.slow ? slow_turns_ : quick_turns_[grammar.share.tenant];
  }

  GrammarPointer next_in_line() {
    for (auto walk = line_.walk(); const auto* turn = walk.next();) {
      if (threads_like(*turn->item) < options.threads) return turn->item;
      if (turn->item->slow) walk.leave_line();
    }
    return nullptr;
  }

  void work() {
    std::unique_lock lock(mutex);
    while (!stopping_) {
      if (std::exchange(untidy_, false)) {
        tidy(lock);
      } else if (const GrammarPointer grammar = next_in_line()) {
        line_.serve(grammar->share, 0);
        line_.remove(grammar->share, {grammar->slow, grammar->arrival});
        give_turn(grammar, lock);
      } else {
        std::erase_if(quick_turns_, [](const auto& each) { return each.second == 0; });
        work_.wait(lock);
      }
    }
  }

  void give_turn(const GrammarPointer& pointer, std::unique_lock<std::mutex>& lock) {
    RunningGrammar& grammar = *pointer;
    const std::string orders = std::exchange(grammar.orders, {});
    const size_t expected = grammar.awaited;
    std::optional<Error> failure = grammar.failure;
    ++threads_like(grammar);
    lock.unlock();
    const auto began = SteadyClock::now();
    std::vector<Frame> frames;
    try {
      if (!failure) frames = grammar.link->take_turn(orders, expected, began + kTurn);
    } catch (const Error& error) {
      failure = error;
    }
    const auto took = SteadyClock::now() - began;
    lock.lock();
    --threads_like(grammar);
    grammar.slow = took > kQuickTurn;
    line_.charge(grammar.share, std::chrono::duration<double>(took).count());
    if (!failure && grammar.link->has_started()) {
      grammar.spent += took;
      const size_t bytes = kBytesOfBareProcess + grammar.link->own_bytes();
      untidy_ |= std::exchange(grammar.bytes, bytes) < bytes;
    }
    for (Frame& frame : frames) {
      if (frame.kind == Frame::Kind::refusal) failure = Error(ErrorKind::invalid, frame.bytes);
      if (!failure) take_mask(grammar, std::move(frame));
    }
    if (grammar.spent > options.time_limit || (grammar.spent >= kTurn && grammar.answers.empty())) {
      failure =
          Error(ErrorKind::invalid,
                fmt::format("the grammar takes over {} s to compile, or to find the tokens for one step",
                            std::chrono::duration<double>(options.time_limit).count()));
    }
    if (!grammar.failure) grammar.failure = failure;
    grammar.in_line = false;
    if (grammar.awaited > 0) join_line(pointer);
    if (grammar.failure) retire(pointer);
    untidy_ |= grammar.answers.empty();
    if (grammar.slow) work_.notify_one();  // its tenant's next quick one may have waited for it
    news.notify_all();
  }

  static void take_mask(RunningGrammar& grammar, Frame frame) {
    --grammar.awaited;
    grammar.spent = {};
    const auto answer = grammar.answers.find(frame.answer);
    if (answer != grammar.answers.end()) answer->second = {answer->second.awaited - 1, std::move(frame)};
  }

  // Ending a process may block, so that waits until the lock is free.
  void retire(const GrammarPointer& grammar) {
    if (!grammar->in_line) retired_.push_back(std::move(grammar->link));
    std::erase_if(grammars_, [&](const auto& each) { return each.second == grammar; });
    untidy_ = true;
  }

  void tidy(std::unique_lock<std::mutex>& lock) {
    while (const GrammarPointer grammar = next_to_go()) {
      grammar->failure = Error(ErrorKind::overloaded,
                               "this tenant's grammars take more than its share of the worker's memory");
      retire(grammar);
      news.notify_all();
    }
    auto retired = std::exchange(retired_, {});
    untidy_ = false;
    lock.unlock();
    retired.clear();
    lock.lock();
  }

  // The grammar to end if the pool is over its limits. Idle ones go before any in use. The tenant that holds
  // most for its weight gives up its oldest idle one, or its largest in use.
  GrammarPointer next_to_go() const {
    std::map<std::string_view, double> held;
    std::map<const VocabularyProcess*, std::set<std::string_view>> users;
    size_t bytes = 0, idle = 0;
    for (const auto& [key, grammar] : grammars_) {
      held[key.tenant] += grammar->bytes / grammar->share.weight;
      bytes += grammar->bytes;
      idle += grammar->answers.empty();
      std::set<std::string_view>& tenants = users[key.vocabulary.get()];
      if (tenants.empty()) bytes += key.vocabulary->memory_bytes();
      if (tenants.insert(key.tenant).second)
        held[key.tenant] += key.vocabulary->memory_bytes() / grammar->share.weight;
    }
    if (bytes <= options.memory_bytes && idle <= options.idle_processes) return nullptr;
    return std::ranges::max_element(grammars_, {},
                                    [&](const auto& each) {
                                      const RunningGrammar& grammar = *each.second;
                                      return std::tuple(
                                          grammar.answers.empty(), held[each.first.tenant],
                                          grammar.answers.empty() ? ~grammar.last_used : grammar.bytes);
                                    })
        ->second;
  }

  std::condition_variable work_;
  std::map<GrammarKey, GrammarPointer> grammars_;
  FairQueue<GrammarPointer> line_;
  int slow_turns_ = 0;                      // under way
  std::map<std::string, int> quick_turns_;  // by tenant
  std::vector<std::unique_ptr<GrammarProcessLink>> retired_;
  uint64_t clock_ = 0;
  bool untidy_ = false;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

namespace {

class ProcessGuide final : public Guide {
 public:
  ProcessGuide(std::shared_ptr<Guides::Pool> pool, GrammarKey key, Share share)
      : pool_(std::move(pool)), key_(std::move(key)), share_(std::move(share)) {}

  ~ProcessGuide() override {
    if (grammar_) pool_->forget(*grammar_, answer_);
  }

  void advance(std::span<const kernels::TokenId> tokens, const Lookahead& ahead) override {
    Frame order{.kind = Frame::Kind::advance, .number = tokens.size()};
    for (const std::span<const int32_t> words :
         {std::span(&ahead.most, size_t{1}), tokens, std::span(ahead.proposal)})
      order.bytes.append(reinterpret_cast<const char*>(words.data()), words.size_bytes());
    pool_->advance(grammar_, answer_, key_, share_, std::move(order));
  }

  bool wait(SteadyClock::time_point deadline) override {
    std::unique_lock lock(pool_->mutex);
    const auto ready = [this] { return grammar_->failure || grammar_->answers[answer_].awaited == 0; };
    return ready() || (deadline > SteadyClock::now() && pool_->news.wait_until(lock, deadline, ready));
  }

  std::vector<kernels::TokenId> draft() override {
    const std::lock_guard lock(pool_->mutex);
    std::vector<kernels::TokenId> tokens(grammar_->failure ? 0 : grammar_->answers[answer_].last.number);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = word_of(row(i), kDraftTokenAt);
    return tokens;
  }

  bool fill(int drafted, std::span<kernels::MaskWord> mask) override {
    const std::lock_guard lock(pool_->mutex);
    if (grammar_->failure) throw Error(*grammar_->failure);
    // A model may have more or fewer tokens than its tokenizer.
    std::ranges::fill(mask, 0);
    row(drafted).copy(reinterpret_cast<char*>(mask.data()), mask.size_bytes(),
                      kMaskAt * sizeof(kernels::MaskWord));
    return word_of(row(drafted), kMayEndAt) != 0;
  }

 private:
  std::string_view row(size_t index) const {
    const Frame& frame = grammar_->answers[answer_].last;
    const size_t bytes = frame.bytes.size() / (frame.number + 1);
    return std::string_view(frame.bytes).substr(index * bytes, bytes);
  }

  static int32_t word_of(std::string_view row, size_t index) {
    int32_t word = 0;
    row.copy(reinterpret_cast<char*>(&word), sizeof word, index * sizeof word);
    return word;
  }

  const std::shared_ptr<Guides::Pool> pool_;
  GrammarKey key_;  // until it is first advanced
  const Share share_;
  GrammarPointer grammar_;
  uint64_t answer_ = 0;
};

}  // namespace

Guides::Guides(GuideOptions options) : pool_(std::make_shared<Pool>(std::move(options))) { pool_->start(); }

Guides::~Guides() { pool_->stop(); }

std::shared_ptr<VocabularyProcess> Guides::add_vocabulary(std::string packed) const {
  return std::make_shared<VocabularyProcess>(pool_->options.command, std::move(packed));
}

std::shared_ptr<Guide> Guides::guide(std::shared_ptr<VocabularyProcess> vocabulary, std::string grammar,
                                     Share share) const {
  GrammarKey key{std::move(vocabulary), share.tenant, std::move(grammar)};
  return std::make_shared<ProcessGuide>(pool_, std::move(key), std::move(share));
}

}  // namespace troupe
