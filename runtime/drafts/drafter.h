#pragma once

#include <memory>
#include <vector>

#include "runtime/drafts/answer_memory.h"
#include "runtime/policy/draft_lengths.h"
#include "runtime/request/request.h"

namespace troupe {

struct Draft {
  std::vector<TokenId> tokens;
  Chances chances;
  std::vector<TokenId> predicted;  // what the request's prediction has from the same place on

  int size() const { return static_cast<int>(tokens.size()); }
  void keep_first(int count);
};

// One request's sources. All of them guess before each step, so each one's acceptance is known whether or not
// its guesses are tried.
class Drafter {
 public:
  // The request must outlive it.
  Drafter(const EngineRequest& request, const AnswerMemory& memory);

  // The most promising guess at what follows the request's tokens.
  Draft propose(int most);
  // For a request with a guide: what to expect of the tokens that its grammar forces.
  Chances chances_of_grammar(int count) const;
  // As much of `proposed` as the grammar allows, and then the tokens that it forces. The guide must be ready.
  Draft follow_grammar(Draft proposed, int most);

 private:
  struct Guesser {
    std::shared_ptr<DraftSource> source;
    Acceptance acceptance;
    Proposal last;
    size_t position = 0;  // of its first token

    Chances chances() const;
  };

  void learn(Guesser& guesser) const;
  void ask(Guesser& guesser, int most) const;

  const EngineRequest& request_;
  std::vector<Guesser> guessers_;  // the prediction first, if there is one
  Guesser grammar_;
};

}  // namespace troupe
