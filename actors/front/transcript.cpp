#include "actors/front/transcript.h"

#include <algorithm>
#include <utility>

#include "runtime/calls/forms.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

constexpr size_t kPromptTokensInUpdate = 1024;

}  // namespace

client::Piece describe_token(const ModelText& text, client::TokenId id, float logprob) {
  const std::string_view bytes = text.token_bytes(id);
  std::string unfinished(bytes);
  std::string readable = unicode::take_finished(unfinished);
  if (!unfinished.empty()) readable += unicode::kReplacement;
  return {id, std::string(bytes), std::move(readable), text.is_special(id), logprob};
}

std::string fingerprint_of(const wire::Version& version) {
  return version.adapter.fingerprint.empty() ? "base" : version.adapter.fingerprint;
}

Transcript::Transcript(std::shared_ptr<const Prepared> prepared, int choice)
    : prepared_(std::move(prepared)),
      choice_(choice),
      seed_(prepared_->job.sampling.seed.value_or(0) + choice),
      scoring_(prepared_->job.score_prompt),
      detokenizer_(
          *prepared_->text,
          std::span(prepared_->job.tokens).first(prepared_->starts_text ? 0 : prepared_->job.prompt_length),
          prepared_->request.skip_special_tokens),
      stops_(prepared_->stops) {
  const wire::Job& job = prepared_->job;
  const Guidance& guidance = prepared_->guidance;
  // The text must be what the grammar saw.
  const bool bound = !job.grammar.empty();
  if (prepared_->request.constraint) detokenizer_.keep_leading_space();
  detokenizer_.keep_special([calls = bound || guidance.shows_calls,
                             thinking = bound || guidance.shows_thinking](std::string_view token) {
    return (calls && marks_calls(token)) || (thinking && marks_thinking(token));
  });
  client::Start& start = update().start.emplace(guidance.start);
  start.fingerprint = fingerprint_of(prepared_->version);
  start.prompt_token_ids = job.tokens;
  start.seed = seed_;
  start.version = prepared_->version.adapter.version;
  if (scoring_) add_prompt_token({0, job.tokens[0]});
  const bool wants_nothing = job.max_new_tokens == 0 && job.output == client::Output::tokens;
  if (!scoring_ && !finished_ && wants_nothing) finish(client::FinishReason::length);
}

wire::Job Transcript::resume() {
  if (scoring_) scored_prompt_.resize(1);
  wire::Job job = prepared_->job;
  job.tokens.insert(job.tokens.end(), generated_.begin(), generated_.end());
  job.max_new_tokens -= generated();
  job.sampling.seed = seed_;
  job.score_prompt = scoring_;
  return job;
}

int Transcript::next_position() const {
  return scoring_ ? static_cast<int>(scored_prompt_.size()) : prepared_->job.prompt_length + generated();
}

bool Transcript::accept(const wire::Progress& progress) {
  if (generated_.empty()) cached_tokens_ = std::max(cached_tokens_, progress.cached_tokens);
  rejected_predictions_ += progress.rejected_predictions;
  for (const wire::Scored& scored : progress.tokens) {
    if (finished_) break;
    if (scored.position != next_position()) return false;
    scoring_ ? add_prompt_token(scored) : add_token(scored);
  }
  values_ = progress.values;
  // A worker finishes first if the answer is only values, or if its context is shorter than the front knew.
  if (!finished_ && progress.ending == wire::Ending::finished) finish(client::FinishReason::length);
  return true;
}

void Transcript::borrow_scores() {
  if (!scoring_ || prepared_->scored_prompt.empty()) return;
  scored_prompt_ = prepared_->scored_prompt;
  deliver_prompt();
}

client::Token Transcript::describe(const wire::Scored& scored) const {
  client::Token token{.piece = describe_token(*prepared_->text, scored.token, scored.logprob),
                      .rank = scored.rank};
  for (const auto& [id, logprob] : scored.top)
    token.top.push_back(describe_token(*prepared_->text, id, logprob));
  return token;
}

void Transcript::add_prompt_token(const wire::Scored& scored) {
  scored_prompt_.push_back(describe(scored));
  if (std::ssize(scored_prompt_) < prepared_->job.prompt_length) return;
  if (choice_ == 0 && prepared_->request.n > 1) prepared_->scored_prompt = scored_prompt_;
  deliver_prompt();
}

// In updates of their own, to keep each message short. The client joins them again.
void Transcript::deliver_prompt() {
  scoring_ = false;
  Detokenizer detokenizer(*prepared_->text, {}, prepared_->request.skip_special_tokens);
  for (size_t i = 0; i < scored_prompt_.size(); ++i) {
    if (i % kPromptTokensInUpdate == 0) updates_.push_back({choice_});
    client::Token& token = scored_prompt_[i];
    token.delta = detokenizer.push(token.piece.id);
    if (i + 1 == scored_prompt_.size()) token.delta += detokenizer.finish();
    update().prompt.push_back(std::move(token));
  }
  scored_prompt_ = std::vector<client::Token>();
  if (prepared_->job.max_new_tokens == 0) finish(client::FinishReason::length);
}

void Transcript::add_token(const wire::Scored& scored) {
  generated_.push_back(scored.token);
  // A step is counted at its first token, since a stop string may end the answer before its last.
  steps_ += std::exchange(in_draft_, scored.drafted) ? 0 : 1;
  accepted_predictions_ += scored.predicted ? 1 : 0;
  const bool stops = std::ranges::count(prepared_->job.stop_tokens, scored.token) > 0;
  client::Token& token = update().tokens.emplace_back(describe(scored));
  if (!stops || (prepared_->request.include_stop && !prepared_->request.constraint))
    token.delta = detokenizer_.push(scored.token);
  if (generated() > prepared_->job.min_tokens) token.delta = stops_.push(token.delta);
  if (stops) return finish(client::FinishReason::stop_token);
  if (stops_.matched() || generated() == prepared_->job.max_new_tokens) finish(client::FinishReason::length);
}

void Transcript::finish(client::FinishReason reason) {
  finished_ = true;
  client::Update& last = update();
  if (!stops_.matched() && !last.tokens.empty()) {
    last.tokens.back().delta += stops_.push(detokenizer_.finish());
    last.tokens.back().delta += stops_.finish();
  }
  if (stops_.matched()) reason = client::FinishReason::stop_string;
  last.finish = client::Finish{
      reason, stops_.matched().value_or(""), prepared_->job.prompt_length, cached(),          generated(),
      steps_, accepted_predictions_,         rejected_predictions_,        std::move(values_)};
}

client::Update& Transcript::update() {
  if (updates_.empty()) updates_.push_back({choice_});
  return updates_.back();
}

std::vector<client::Update> Transcript::take_updates() { return std::exchange(updates_, {}); }

}  // namespace troupe
