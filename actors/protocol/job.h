#pragma once

// A job as an engine takes it. A front checks a request in this form, so that no worker will refuse it.

#include "actors/protocol/messages.h"
#include "runtime/request/request.h"

namespace troupe {

inline EngineRequest to_engine_request(RequestId id, wire::Job job) {
  const client::Sampling& sampling = job.sampling;
  EngineRequest request{.id = id,
                        .tokens = std::move(job.tokens),
                        .prompt_length = job.prompt_length,
                        .max_new_tokens = job.max_new_tokens,
                        .adapter = std::move(job.content),
                        .sampling = {.temperature = sampling.temperature,
                                     .top_k = sampling.top_k,
                                     .top_p = sampling.top_p,
                                     .min_p = sampling.min_p,
                                     .repetition_penalty = sampling.repetition_penalty,
                                     .frequency_penalty = sampling.frequency_penalty,
                                     .presence_penalty = sampling.presence_penalty,
                                     .seed = sampling.seed.value_or(0)},
                        .stop_tokens = std::move(job.stop_tokens),
                        .top_logprobs = job.top_logprobs,
                        .score_prompt = job.score_prompt,
                        .tenant = std::move(job.tenant),
                        .tenant_weight = job.tenant_weight,
                        .cache_salt = std::move(job.cache_salt),
                        .priority = job.priority,
                        .min_tokens = job.min_tokens,
                        .allowed_tokens = std::move(job.allowed_tokens),
                        .prediction = std::move(job.prediction),
                        .processed_logprobs = job.processed_logprobs,
                        .output = static_cast<Output>(job.output)};
  for (wire::Phrase& phrase : job.banned_phrases) request.banned_phrases.push_back(std::move(phrase.tokens));
  for (const auto& [token, bias] : sampling.logit_bias) request.logit_bias.push_back({token, bias});
  return request;
}

}  // namespace troupe
