#pragma once

#include "actors/system/actor.h"
#include "actors/system/single_flight.h"
#include "runtime/policy/lru.h"
#include "runtime/request/guide.h"

namespace troupe {

class Guides;
class VocabularyProcess;

// The part of a worker that gives each constrained request its guide. A worker has no tokenizer, so it asks a
// request's front for the vocabulary the first time.
class Grammars {
 public:
  Grammars(const Actor& owner, std::vector<std::string> command);
  ~Grammars();

  void find_guide(const std::string& front, uint64_t request, wire::Job job,
                  Callback<std::shared_ptr<Guide>> done);

 private:
  using Vocabulary = std::shared_ptr<VocabularyProcess>;
  static constexpr size_t kBytesOfKeptVocabularies = 512 << 20;

  const Actor& owner_;
  const std::vector<std::string> command_;
  std::unique_ptr<Guides> guides_;  // from its first use
  Lru<Vocabulary> vocabularies_{kBytesOfKeptVocabularies};
  SingleFlight<Vocabulary> fetching_;
};

}  // namespace troupe
