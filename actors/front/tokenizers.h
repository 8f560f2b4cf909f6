#pragma once

#include <deque>
#include <list>
#include <optional>

#include "actors/system/actor.h"
#include "actors/system/single_flight.h"
#include "runtime/policy/lru.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// A front's pool of tokenizer actors, and the tokenizers and chat templates that they use: the base's and the
// adapters' own. Part of the front's actor, in which its callbacks run.
class Tokenizers {
 public:
  Tokenizers(Network& network, Transfers& transfers, wire::TextPointer base, std::shared_ptr<Mailbox> owner);
  ~Tokenizers();

  // An adapter's own files come from the store the first time.
  void find_text(const wire::Version& version, Callback<wire::TextPointer> done);
  // The same ahead of need, if there is room.
  void prefetch(const wire::Version& version);

  // A long prompt, or an adapter's template or regexes, may take seconds. So jobs wait in lanes that take
  // turns, and only the base's short jobs get every tokenizer at once. Both throw Error(overloaded) if a lane
  // is full.
  void encode(wire::TextPointer text, client::Prompt prompt, bool with_pieces, int max_context,
              Callback<client::Tokenized> done);
  void decode(wire::TextPointer text, std::vector<client::TokenId> tokens, bool skip_special,
              Callback<std::string> done);

 private:
  struct Lane {
    const ModelText* text;
    bool long_jobs;
    bool operator==(const Lane&) const = default;
  };
  struct Member {
    ActorRef<wire::TokenizerMessage> actor;
    std::optional<Lane> busy_with;
  };
  struct WaitingJob {
    std::function<void(Member&)> start;
    size_t bytes;
  };
  struct Queue {
    Lane lane;
    std::deque<WaitingJob> jobs;
    size_t bytes = 0;
  };

  template <class Job>
  void run(Job job, size_t bytes);
  void start_jobs();
  void load(const std::string& hash, const Ticket& ticket);

  static constexpr size_t kKeptBytes = size_t{2} << 30;
  static constexpr size_t kKeptTexts = 64;
  static constexpr size_t kPrefetchedTexts = 8;

  Network& network_;
  Transfers& transfers_;
  wire::TextPointer base_;
  std::shared_ptr<Mailbox> owner_;
  std::vector<Member> pool_;
  std::list<Queue> queues_;  // none is empty; the first has the next turn
  size_t prefetching_ = 0;
  Lru<wire::TextPointer> texts_{kKeptBytes};  // by the hash of their files
  SingleFlight<wire::TextPointer> loading_;
  ThreadPool loaders_{2};
};

}  // namespace troupe
