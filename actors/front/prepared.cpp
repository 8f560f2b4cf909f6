#include "actors/front/prepared.h"

#include <algorithm>

#include "actors/protocol/job.h"

namespace troupe {
namespace {

constexpr size_t kMaxPromptBytes = 8 << 20;
constexpr size_t kMaxPredictionBytes = 1 << 20;
constexpr size_t kMaxPredictedTokens = 1 << 20;  // of all n answers, each of which has a copy
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 4096;
constexpr size_t kMaxListedTokens = 16384;
constexpr size_t kMaxLabelBytes = 1024;
constexpr size_t kMaxAbortedIds = 16384;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;
constexpr size_t kMaxConstraintBytes = 1 << 20;
constexpr size_t kMaxGrammarBytesOfAllAnswers = 16 << 20;
constexpr size_t kMaxBannedTokens = 1 << 17;   // each answer has a copy, and reads it in each step
constexpr int64_t kMaxPromptScores = 1 << 22;  // the front holds them until a prompt is wholly scored

void check_guidance(const client::Request& request) {
  const auto& chat = request.prompt.chat;
  const bool must_call = chat && chat->tool_choice == client::ToolChoice::required;
  check_field(!chat || chat->only_tool.empty() || must_call, "tool_choice",
              "only_tool needs the tool choice `required`");
  check_field(!chat || chat->max_thinking_tokens.value_or(0) >= 0, "max_thinking_tokens",
              "max_thinking_tokens must not be negative");
  if (const auto& constraint = request.constraint) {
    check_field(constraint->field.size() <= kMaxLabelBytes, "constraint", "its field may have {} bytes",
                kMaxLabelBytes);
    check_field(troupe::bytes_of(*constraint) <= kMaxConstraintBytes, constraint->field.c_str(),
                "{} may have {} bytes", constraint->field, kMaxConstraintBytes);
  }
}

void check_endings(const client::Request& request, const Guidance& guidance) {
  if (!request.constraint && !guidance.start.calls_are_bound) return;
  const std::string cause = request.constraint ? request.constraint->field : "a forced or strict tool";
  check_field(request.stop.empty(), "stop",
              "stop can't be given with {}, since it could end an answer that doesn't fit yet", cause);
  check_field(!request.ignore_eos, "ignore_eos", "ignore_eos can't be given with {}, which ends the answer",
              cause);
}

void take_file_defaults(client::Request& request, const ModelText& text, int room) {
  const client::FileDefaults& open = request.file_defaults;
  const SamplingDefaults& file = open.from_base ? text.sampling_defaults() : text.adapter_defaults();
  const auto take = [](bool wanted, const auto& value, auto& setting) {
    if (wanted && value) setting = *value;
  };
  client::Sampling& sampling = request.sampling;
  take(open.temperature, file.temperature, sampling.temperature);
  take(open.top_k, file.top_k, sampling.top_k);
  if (open.top_k) sampling.top_k = std::max(sampling.top_k, 0);  // files for vLLM have -1 for all
  take(open.top_p, file.top_p, sampling.top_p);
  take(open.min_p, file.min_p, sampling.min_p);
  take(open.repetition_penalty, file.repetition_penalty, sampling.repetition_penalty);
  if (open.max_tokens && file.max_new_tokens)
    request.max_tokens = std::min(std::max({*file.max_new_tokens, request.min_tokens, 1}), room);
}

void prepare_pooling(client::Request& request, Encoded& encoded, const ModelText& text) {
  check_field(request.n == 1, "n", "a request for scores or a vector has one answer");
  check_field(encoded.guidance.grammar.empty(), "output",
              "a request for scores or a vector takes no constraint");
  request.max_tokens = request.max_tokens.value_or(0);
  request.file_defaults = {};
  if (request.output != client::Output::scores) return;
  // transformers reads a classifier at the last token that is no padding.
  while (encoded.prompt.size() > 1 && encoded.prompt.back() == text.padding_token())
    encoded.prompt.pop_back();
}

}  // namespace

size_t bytes_of(const client::Prompt& prompt) {
  const auto& chat = prompt.chat;
  return chat ? chat->messages.size() + chat->tools.size() + chat->template_kwargs.size()
              : prompt.text.size() + prompt.token_ids.size() * sizeof(client::TokenId);
}

size_t bytes_of(const client::Constraint& constraint) {
  size_t bytes = constraint.text.size() + constraint.whitespace_pattern.size() + constraint.field.size();
  for (const std::string& choice : constraint.choices) bytes += sizeof(uint32_t) + choice.size();
  return bytes;
}

void check_limits(const client::Prompt& prompt) {
  check_field(!prompt.text.empty() + !prompt.token_ids.empty() + prompt.chat.has_value() <= 1, "prompt",
              "a prompt is one of text, token ids and chat messages");
  const size_t bytes = bytes_of(prompt);
  check_field(bytes <= kMaxPromptBytes, prompt.chat ? "messages" : "prompt",
              "the prompt is too long: it has {} bytes, and the limit is {}", bytes, kMaxPromptBytes);
  check_field(prompt.truncate >= client::kTruncateToFit, "truncate", "truncate must not be less than -1");
}

void check_limits(const client::Request& request) {
  check_limits(request.prompt);
  check_guidance(request);
  check_field(request.n >= 1 && request.n <= kMaxChoices, "n", "n must be from 1 to {}", kMaxChoices);
  check_field(!request.blend || request.model.source.empty(), "blend",
              "a request has a source or a blend, not both");
  check_field(request.prediction.size() <= kMaxPredictionBytes, "prediction", "prediction may have {} bytes",
              kMaxPredictionBytes);
  check_field(request.stop.size() <= kMaxStops, "stop", "there may be {} stop strings", kMaxStops);
  for (const std::string& stop : request.stop) {
    check_field(!stop.empty() && stop.size() <= kMaxStopBytes, "stop", "a stop string has 1 to {} bytes",
                kMaxStopBytes);
  }
  check_field(request.stop_token_ids.size() <= kMaxListedTokens, "stop_token_ids",
              "there may be {} stop tokens", kMaxListedTokens);
  check_field(request.sampling.logit_bias.size() <= kMaxListedTokens, "logit_bias",
              "logit_bias may have {} entries", kMaxListedTokens);
  check_field(request.allowed_token_ids.size() <= kMaxListedTokens, "allowed_token_ids",
              "there may be {} allowed tokens", kMaxListedTokens);
  check_field(request.bad_words.size() <= kMaxBadWords, "bad_words", "there may be {} bad words",
              kMaxBadWords);
  for (const std::string& word : request.bad_words) {
    check_field(word.find_first_not_of(' ') != std::string::npos && word.size() <= kMaxBadWordBytes,
                "bad_words", "a bad word has 1 to {} bytes, and more than spaces", kMaxBadWordBytes);
  }
  for (const auto& [field, label] : {std::pair("tenant", &request.tenant),
                                     {"cache_salt", &request.cache_salt},
                                     {"id", &request.id},
                                     {"handle", &request.handle},
                                     {"user", &request.user}}) {
    check_field(label->size() <= kMaxLabelBytes, field, "{} may have {} bytes", field, kMaxLabelBytes);
  }
}

void check_limits(const client::Steering& order) {
  check_field(order.tenant.size() <= kMaxLabelBytes, "tenant", "tenant may have {} bytes", kMaxLabelBytes);
  check_field(order.ids.empty() || order.action == client::SteeringAction::abort, "ids",
              "only an abort takes ids");
  check_field(order.ids.size() <= kMaxAbortedIds, "ids", "there may be {} ids", kMaxAbortedIds);
  for (const std::string& id : order.ids)
    check_field(!id.empty() && id.size() <= kMaxLabelBytes, "ids", "an id has 1 to {} bytes", kMaxLabelBytes);
}

Prepared prepare(client::Request request, Encoded encoded, wire::Version version, TextPointer text,
                 int max_context) {
  check_endings(request, encoded.guidance);
  if (request.output != client::Output::tokens) prepare_pooling(request, encoded, *text);
  const int length = static_cast<int>(encoded.prompt.size());
  const int room = std::max(1, max_context - length);
  if (request.lower_max_tokens && request.max_tokens > room) request.max_tokens.reset();
  const bool open_ended = !request.max_tokens;
  take_file_defaults(request, *text, room);
  wire::Job job{.tokens = std::move(encoded.prompt),
                .prompt_length = length,
                .max_new_tokens = request.max_tokens.value_or(room),
                .content = version.adapter.fingerprint,
                .sampling = std::move(request.sampling),
                .stop_tokens = request.stop_token_ids,
                .top_logprobs = request.top_logprobs,
                .score_prompt = request.score_prompt,
                .tenant = request.tenant,
                .tenant_weight = request.tenant_weight,
                .cache_salt = request.cache_salt,
                .priority = request.priority,
                .min_tokens = request.min_tokens,
                .allowed_tokens = std::move(request.allowed_token_ids),
                .banned_phrases = std::move(encoded.banned_phrases),
                .grammar = std::move(encoded.guidance.grammar),
                .vocabulary = std::move(encoded.guidance.vocabulary),
                .prediction = std::move(encoded.prediction),
                .processed_logprobs = request.processed_logprobs,
                .output = request.output};
  check_field(job.prediction.size() * request.n <= kMaxPredictedTokens, "prediction",
              "prediction may have {} tokens for all n answers", kMaxPredictedTokens);
  // The worker indexes all of it between two steps, and the answer could not get further into it.
  job.prediction.resize(std::min<size_t>(job.prediction.size(), max_context));
  check_field(job.grammar.size() * request.n <= kMaxGrammarBytesOfAllAnswers, "n",
              "n may be at most {} for a grammar of this size",
              kMaxGrammarBytesOfAllAnswers / std::max<size_t>(job.grammar.size(), 1));
  if (open_ended) request.max_tokens.reset();  // a worker with a shorter context will still do
  size_t banned_tokens = 0;
  for (const wire::Phrase& phrase : job.banned_phrases) banned_tokens += phrase.tokens.size() * request.n;
  check_field(banned_tokens <= kMaxBannedTokens, "bad_words",
              "the spellings of bad_words have {} tokens for all n answers, and the limit is {}",
              banned_tokens, kMaxBannedTokens);
  check_request(to_engine_request(0, job), version.vocab, max_context);
  // LiteLLM knows this refusal by its last words, and then falls back to a longer model.
  check_field(
      job.max_new_tokens <= max_context - length, "max_tokens",
      "the prompt's {} tokens and max_tokens of {} are more than the model's maximum context limit of {}",
      length, job.max_new_tokens, max_context);
  check_field(job.min_tokens <= job.max_new_tokens, "min_tokens",
              "min_tokens is {}, but the answer may have only {}", job.min_tokens, job.max_new_tokens);
  const int64_t scores = job.score_prompt ? int64_t{request.n} * length * (1 + job.top_logprobs) : 0;
  check_field(scores <= kMaxPromptScores, "logprobs",
              "scoring the prompt gives {} log-probabilities, and the limit is {}; lower n or logprobs",
              scores, kMaxPromptScores);
  if (!request.ignore_eos) {
    std::ranges::copy_if(text->eos_tokens(), std::back_inserter(job.stop_tokens),
                         [&](client::TokenId id) { return id >= 0 && id < version.vocab; });
  }
  std::vector<PrefixMark> prefixes = mark_prefixes(job.tokens, job.content + job.cache_salt);
  StopMatcher stops(std::exchange(request.stop, {}), request.include_stop);
  return {std::move(request),  std::move(version), std::move(text),     std::move(job),
          std::move(prefixes), std::move(stops),   encoded.starts_text, std::move(encoded.guidance)};
}

}  // namespace troupe
