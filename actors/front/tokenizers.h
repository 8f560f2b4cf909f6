#pragma once

#include "actors/front/prepared.h"
#include "actors/system/actor.h"
#include "actors/system/single_flight.h"
#include "runtime/policy/job_lanes.h"
#include "runtime/policy/lru.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// A front's tokenizers and chat templates, the base's and the adapters' own, and the threads that run them.
class Tokenizers {
 public:
  Tokenizers(const Actor& owner, Transfers& transfers, TextPointer base);

  // An adapter's own files come from the store the first time.
  void find_text(const wire::Version& version, Callback<TextPointer> done);
  // The same ahead of need, if there is room.
  void prefetch(const wire::Version& version);

  // Both throw Error(overloaded) if too much waits. Unless `max_context` is 0, a prompt far beyond it is
  // refused.
  void encode(const TextPointer& text, client::Prompt prompt, bool with_pieces, int max_context,
              Callback<client::Tokenized> done);
  void decode(const TextPointer& text, std::vector<client::TokenId> tokens, bool skip_special,
              Callback<std::string> done);

 private:
  // A long prompt, or an adapter's template or regexes, may take seconds.
  using Kind = std::pair<const ModelText*, bool>;  // the text, and whether the job is long

  template <class T>
  void run(const TextPointer& text, size_t bytes, std::function<T()> work, Callback<T> done);
  void start_jobs();
  TextPointer receive_text(const Ticket& ticket) const;

  static constexpr size_t kKeptBytes = size_t{2} << 30;
  static constexpr size_t kKeptTexts = 64;
  static constexpr size_t kPrefetchedTexts = 8;

  const Actor& owner_;
  Transfers& transfers_;
  const TextPointer base_;
  const int thread_count_ = std::clamp(owner_.network.platform().cores() / 4, 2, 8);
  JobLanes<Kind, Task> jobs_{thread_count_, {base_.get(), false}};
  size_t prefetching_ = 0;
  Lru<TextPointer> texts_{kKeptBytes};  // by the hash of their files
  SingleFlight<TextPointer> loading_;
  const std::unique_ptr<Threads> threads_ = owner_.start_threads(thread_count_);
  const std::unique_ptr<Threads> loaders_ = owner_.start_threads(2);
};

}  // namespace troupe
