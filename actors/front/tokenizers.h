#pragma once

#include "actors/front/guidance.h"
#include "actors/front/prepared.h"
#include "actors/system/fair_threads.h"
#include "actors/system/single_flight.h"
#include "runtime/policy/lru.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

// A front's tokenizers and chat templates, the base's and the adapters' own, and the threads that run them.
class Tokenizers {
 public:
  Tokenizers(const Actor& owner, Transfers& transfers, TextPointer base);

  // An adapter's own files come from the store the first time.
  void find_text(const Errand& errand, const wire::Version& version, Callback<TextPointer> done);
  // The same ahead of need, if there is room.
  void prefetch(const wire::Version& version);

  // These throw Error(overloaded) if too much waits.
  void encode(const ErrandPointer& errand, const TextPointer& text, client::Prompt prompt, bool with_pieces,
              Callback<client::Tokenized> done);
  // Takes the request's prompt, bad words and constraint. A prompt far beyond `max_context` is refused.
  void encode(const ErrandPointer& errand, const TextPointer& text, client::Request& request, int max_context,
              Callback<Encoded> done);
  void decode(const ErrandPointer& errand, const TextPointer& text, std::vector<client::TokenId> tokens,
              bool skip_special, Callback<std::string> done);

  void pack_vocabulary(const ErrandPointer& errand, const TextPointer& text, Callback<wire::Vocabulary> done);

 private:
  template <class T>
  void run(const ErrandPointer& errand, const TextPointer& text, size_t bytes, std::function<T()> work,
           Callback<T> done, bool slow = false);
  void fetch_text(const std::string& content, const FairThreads::Job& job, Instant deadline,
                  const Callback<TextPointer>& done);
  TextPointer receive_text(const Ticket& ticket) const;

  static constexpr size_t kKeptBytes = size_t{2} << 30;
  static constexpr size_t kKeptTexts = 64;
  static constexpr size_t kPrefetchedTexts = 8;

  const Actor& owner_;
  Transfers& transfers_;
  const TextPointer base_;
  size_t prefetching_ = 0;
  Lru<TextPointer> texts_{kKeptBytes};  // by the hash of their files
  SingleFlight<TextPointer> loading_;
  VocabularyHashes vocabularies_;
  FairThreads threads_{owner_, 1 + std::clamp(owner_.network.platform().cores() / 4, 2, 8)};
  FairThreads loaders_{owner_, 3};
};

}  // namespace troupe
