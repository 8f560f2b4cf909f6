#pragma once

#include "actors/front/prepared.h"
#include "runtime/text/detokenizer.h"
#include "runtime/text/stop_matcher.h"

namespace troupe {

client::Piece describe_token(const ModelText& text, client::TokenId id, float logprob = 0);
std::string fingerprint_of(const wire::Version& version);

// One answer so far, across however many attempts. It decides where the answer ends.
class Transcript {
 public:
  Transcript(std::shared_ptr<const Prepared> prepared, int choice);

  // The job for the next attempt. Forgets a prompt that is only partly scored.
  wire::Job resume();
  // Takes the tokens up to the first that is out of order, and returns false if there is such a one.
  bool accept(const wire::Progress& progress);
  // Takes the prompt's scores from the first of the n answers, if that has them.
  void borrow_scores();
  void abort() { finish(client::FinishReason::aborted); }

  // The news since the last call, starting with Start.
  std::vector<client::Update> take_updates();
  bool finished() const { return finished_; }
  int generated() const { return static_cast<int>(generated_.size()); }
  int cached() const { return std::min(cached_tokens_, prepared_->job.prompt_length); }

 private:
  int next_position() const;
  client::Token describe(const wire::Scored& scored) const;
  void add_prompt_token(const wire::Scored& scored);
  void deliver_prompt();
  void add_token(const wire::Scored& scored);
  void finish(client::FinishReason reason);
  client::Update& update();

  std::shared_ptr<const Prepared> prepared_;
  int choice_;
  uint64_t seed_;
  bool scoring_;
  std::vector<client::Token> scored_prompt_;
  std::vector<client::TokenId> generated_;
  int cached_tokens_ = 0;
  int steps_ = 0;
  bool in_draft_ = false;
  int accepted_predictions_ = 0;
  int rejected_predictions_ = 0;
  std::vector<float> values_;
  Detokenizer detokenizer_;
  StopMatcher stops_;
  bool finished_ = false;
  std::vector<client::Update> updates_;
};

}  // namespace troupe
