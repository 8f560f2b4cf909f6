#include "runtime/request/request.h"

#include <algorithm>
#include <limits>

#include "kernels/backend.h"

namespace troupe {
namespace {

void check_range(const char* field, double value, double lowest, double highest) {
  if (value >= lowest && value <= highest) return;  // NaN fails both
  throw Error(ErrorKind::invalid,
              fmt::format("{} must be from {:g} to {:g}, not {:g}", field, lowest, highest, value), field);
}

void check_above_zero(const char* field, float value, double highest) {
  if (value > 0 && value <= highest) return;
  throw Error(ErrorKind::invalid,
              fmt::format("{} must be above 0 and at most {:g}, not {:g}", field, highest, value), field);
}

void check_token(const char* field, TokenId token, int vocab) {
  if (token >= 0 && token < vocab) return;
  throw Error(
      ErrorKind::invalid,
      fmt::format("{} holds token id {}, but the vocabulary's ids are 0 to {}", field, token, vocab - 1),
      field);
}

}  // namespace

void check_output(Output output, bool of_classifier) {
  if (output == Output::scores && !of_classifier)
    throw Error(ErrorKind::invalid, "this model has no score head; name an adapter of task_type SEQ_CLS",
                "model");
  if (output == Output::tokens && of_classifier)
    throw Error(ErrorKind::invalid,
                "this adapter is a classifier (SEQ_CLS), and gives no text; use /classify", "model");
}

void check_request(const EngineRequest& request, int vocab, int max_context) {
  constexpr double kAnyCount = std::numeric_limits<int>::max();
  const auto length = static_cast<int64_t>(request.tokens.size());
  if (request.prompt_length < 1 || request.prompt_length > length)
    throw Error(ErrorKind::invalid, "the prompt is empty", "prompt");
  if (request.prompt_length + (request.max_new_tokens > 0 ? 1 : 0) > max_context || length > max_context) {
    throw Error(ErrorKind::invalid,
                fmt::format("the prompt is too long: it has {} tokens, and the model's maximum context "
                            "limit, answer included, is {}",
                            length, max_context),
                "prompt");
  }
  for (const TokenId token : request.tokens) check_token("prompt", token, vocab);
  for (const TokenId token : request.stop_tokens)
    check_token("stop_token_ids", token, vocab + kernels::kMaxAddedTokens);
  for (const TokenId token : request.allowed_tokens) check_token("allowed_token_ids", token, vocab);
  for (const LogitBias& entry : request.logit_bias) {
    check_token("logit_bias", entry.token, vocab);
    check_range("logit_bias", entry.bias, -100, 100);
  }

  if (request.output != Output::tokens && (request.max_new_tokens > 0 || request.score_prompt))
    throw Error(ErrorKind::invalid, "a request for scores or a vector generates and scores no tokens",
                "output");
  if (request.adapter.empty()) check_output(request.output, false);

  const kernels::Sampling& sampling = request.sampling;
  check_range("max_tokens", request.max_new_tokens, 0, kAnyCount);
  check_range("min_tokens", request.min_tokens, 0, kAnyCount);
  check_range("logprobs", request.top_logprobs, 0, std::min(kernels::kMaxTopLogprobs, vocab));
  check_range("temperature", sampling.temperature, 0, 100);
  check_range("top_k", sampling.top_k, 0, kAnyCount);
  check_above_zero("top_p", sampling.top_p, 1);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.01F, 100);
  check_range("frequency_penalty", sampling.frequency_penalty, -2, 2);
  check_range("presence_penalty", sampling.presence_penalty, -2, 2);
  check_above_zero("tenant_weight", request.tenant_weight, 1e6);
}

}  // namespace troupe
