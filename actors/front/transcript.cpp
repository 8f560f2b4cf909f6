#include "actors/front/transcript.h"

#include <algorithm>
#include <utility>

#include "actors/system/network.h"
#include "actors/worker/job.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

constexpr size_t kMaxPromptBytes = 8 << 20;
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 4096;
constexpr size_t kMaxListedTokens = 16384;
constexpr size_t kMaxLabelBytes = 1024;
constexpr int kMaxChoices = 128;
constexpr size_t kPromptTokensInUpdate = 1024;

template <class... Args>
void require(bool holds, const char* field, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw Error(ErrorKind::invalid, fmt::format(message, std::forward<Args>(args)...), field);
}

}  // namespace

void check_limits(const client::Prompt& prompt) {
  require(!prompt.text.empty() + !prompt.token_ids.empty() + prompt.chat.has_value() <= 1, "prompt",
          "a prompt is one of text, token ids and chat messages");
  const auto& chat = prompt.chat;
  const size_t bytes = chat ? chat->messages.size() + chat->tools.size() + chat->template_kwargs.size()
                            : prompt.text.size() + prompt.token_ids.size() * sizeof(client::TokenId);
  require(bytes <= kMaxPromptBytes, chat ? "messages" : "prompt",
          "the prompt is too long: it has {} bytes, and the limit is {}", bytes, kMaxPromptBytes);
  require(prompt.truncate >= 0, "truncate", "truncate must not be negative");
}

void check_limits(const client::Request& request) {
  check_limits(request.prompt);
  require(request.n >= 1 && request.n <= kMaxChoices, "n", "n must be from 1 to {}", kMaxChoices);
  require(!request.blend || request.model.source.empty(), "blend",
          "a request has a source or a blend, not both");
  require(request.stop.size() <= kMaxStops, "stop", "there may be {} stop strings", kMaxStops);
  for (const std::string& stop : request.stop) {
    require(!stop.empty() && stop.size() <= kMaxStopBytes, "stop", "a stop string has 1 to {} bytes",
            kMaxStopBytes);
  }
  require(request.stop_token_ids.size() <= kMaxListedTokens, "stop_token_ids", "there may be {} stop tokens",
          kMaxListedTokens);
  require(request.sampling.logit_bias.size() <= kMaxListedTokens, "logit_bias",
          "logit_bias may have {} entries", kMaxListedTokens);
  for (const auto& [field, label] :
       {std::pair("tenant", &request.tenant), {"cache_salt", &request.cache_salt}, {"id", &request.id}}) {
    require(label->size() <= kMaxLabelBytes, field, "{} may have {} bytes", field, kMaxLabelBytes);
  }
}

void check_may_fit(const client::Prompt& prompt, int max_context) {
  constexpr size_t kLongestTokenBytes = 256;
  require(prompt.truncate > 0 || prompt.text.size() <= kLongestTokenBytes * max_context, "prompt",
          "the prompt is too long: its {} bytes can't fit the context limit of {} tokens", prompt.text.size(),
          max_context);
}

Prepared prepare(client::Request request, std::vector<client::TokenId> prompt, wire::Version version,
                 wire::TextPointer text, int max_context) {
  const int length = static_cast<int>(prompt.size());
  wire::Job job{.tokens = std::move(prompt),
                .prompt_length = length,
                .max_new_tokens = request.max_tokens.value_or(std::max(1, max_context - length)),
                .content = version.adapter.fingerprint,
                .sampling = std::move(request.sampling),
                .stop_tokens = request.stop_token_ids,
                .top_logprobs = request.top_logprobs,
                .score_prompt = request.score_prompt,
                .tenant = request.tenant,
                .tenant_weight = request.tenant_weight,
                .cache_salt = request.cache_salt};
  // Below 2^53, so that it survives a JSON reader that has only doubles.
  if (!job.sampling.seed) job.sampling.seed = random_id() >> 12;
  check_request(to_engine_request(0, job), version.vocab, max_context);
  require(job.max_new_tokens <= max_context - length, "max_tokens",
          "the prompt's {} tokens and max_tokens of {} are more than the context limit of {}", length,
          job.max_new_tokens, max_context);
  if (!request.ignore_eos) {
    std::ranges::copy_if(text->eos_tokens(), std::back_inserter(job.stop_tokens),
                         [&](client::TokenId id) { return id >= 0 && id < version.vocab; });
  }
  std::vector<PrefixMark> prefixes = mark_prefixes(job.tokens, job.content + job.cache_salt);
  return {std::move(request), std::move(version), std::move(text), std::move(job), std::move(prefixes)};
}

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
      detokenizer_(*prepared_->text, prepared_->job.tokens, prepared_->request.skip_special_tokens),
      stops_(prepared_->request.stop, prepared_->request.include_stop) {
  const wire::Job& job = prepared_->job;
  update().start = client::Start{fingerprint_of(prepared_->version), job.tokens, seed_};
  if (scoring_) add_prompt_token({0, job.tokens[0]});
  if (!scoring_ && !finished_ && job.max_new_tokens == 0) finish(client::FinishReason::length);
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
  for (const wire::Scored& scored : progress.tokens) {
    if (finished_) break;
    if (scored.position != next_position()) return false;
    scoring_ ? add_prompt_token(scored) : add_token(scored);
  }
  // The worker's context limit is lower than was known.
  if (!finished_ && progress.ending == wire::Ending::finished) finish(client::FinishReason::length);
  return true;
}

client::Token Transcript::describe(const wire::Scored& scored) const {
  client::Token token{describe_token(*prepared_->text, scored.token, scored.logprob)};
  for (const auto& [id, logprob] : scored.top)
    token.top.push_back(describe_token(*prepared_->text, id, logprob));
  return token;
}

void Transcript::add_prompt_token(const wire::Scored& scored) {
  scored_prompt_.push_back(describe(scored));
  if (std::ssize(scored_prompt_) < prepared_->job.prompt_length) return;
  deliver_prompt();
  if (prepared_->job.max_new_tokens == 0) finish(client::FinishReason::length);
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
}

void Transcript::add_token(const wire::Scored& scored) {
  generated_.push_back(scored.token);
  const bool stops = std::ranges::count(prepared_->job.stop_tokens, scored.token) > 0;
  client::Token& token = update().tokens.emplace_back(describe(scored));
  if (!stops || prepared_->request.include_stop) token.delta = stops_.push(detokenizer_.push(scored.token));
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
  const int length = prepared_->job.prompt_length;
  last.finish = client::Finish{reason, stops_.matched().value_or(""), length,
                               std::min(cached_tokens_, length), generated()};
}

client::Update& Transcript::update() {
  if (updates_.empty()) updates_.push_back({choice_});
  return updates_.back();
}

std::vector<client::Update> Transcript::take_updates() { return std::exchange(updates_, {}); }

}  // namespace troupe
