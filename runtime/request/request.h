#pragma once

// What goes into an engine and what comes out.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/step.h"
#include "runtime/common/error.h"
#include "runtime/request/draft_source.h"
#include "runtime/request/guide.h"

namespace troupe {

using kernels::TokenId;
using kernels::TokenLogprob;
using RequestId = uint64_t;

struct LogitBias {
  TokenId token = 0;
  float bias = 0;
};

// Scores and vectors are read from the prompt's last token, and nothing is generated.
enum class Output {
  tokens,
  scores,  // a classifier's logits
  vector,  // the last, normed hidden state
};

struct EngineRequest {
  RequestId id = 0;             // unique within the engine
  std::vector<TokenId> tokens;  // the prompt, then any that an earlier attempt generated
  int prompt_length = 0;
  int max_new_tokens = 0;  // still to generate; 0 only scores the prompt. The context limit also ends it.
  std::string adapter;     // content hash; empty: the base model
  kernels::Sampling sampling;
  std::vector<LogitBias> logit_bias;
  std::vector<TokenId> stop_tokens;  // delivered, then the request ends
  int top_logprobs = 0;
  bool score_prompt = false;
  std::string tenant;  // tenants with work share the steps and the pool in proportion to their weights
  float tenant_weight = 1;
  std::string cache_salt;  // only requests with the same salt share prefixes
  int priority = 0;        // within its tenant; the lowest goes first
  int min_tokens = 0;      // no stop token is chosen until so many have been generated, in any attempt
  std::vector<TokenId> allowed_tokens;               // empty: all
  std::vector<std::vector<TokenId>> banned_phrases;  // the answer completes none of them
  std::shared_ptr<Guide> guide;                      // of its grammar, if it has one
  std::vector<TokenId> prediction;                   // of the whole answer
  std::shared_ptr<DraftSource> draft_source;         // beside the engine's own, if it has one
  bool processed_logprobs = false;                   // of generated tokens; see SampleRow::processed
  Output output = Output::tokens;
};

// Throws an Error that names the field if a setting is out of range or a token id is not below `vocab`.
void check_request(const EngineRequest& request, int vocab, int max_context);

// Only a classifier gives scores, and it gives no tokens.
void check_output(Output output, bool of_classifier);

struct ScoredToken {
  int position = 0;  // in the sequence; with score_prompt, positions 1 to prompt_length - 1 come first
  TokenId token = 0;
  float logprob = 0;
  std::vector<TokenLogprob> top;
  bool drafted = false;    // so it took no step of its own
  bool predicted = false;  // a step with a draft found it in the request's prediction
  int rank = 0;            // of a prompt's token
};

enum class FinishReason { none, stop_token, length, failed };

// A request's news from one step. Positions never repeat or skip.
struct RequestUpdate {
  RequestId id = 0;
  std::vector<ScoredToken> tokens;
  int cached_tokens = 0;  // of the prompt, found in the prefix cache
  FinishReason finish = FinishReason::none;
  std::optional<Error> error;      // if it failed
  bool needs_larger_pool = false;  // it failed only because this pool is too small
  int rejected_predictions = 0;    // tokens of the prediction that were tried in vain
  std::vector<float> values;       // the scores or the vector
};

struct EngineEvents {
  std::vector<RequestUpdate> updates;
  // Each is answered with provide_adapter or fail_adapter. One that was evicted is asked for again.
  std::vector<std::string> wanted_adapters;
  // Too far down the queue to be fetched yet. Each is answered with provide_adapter if it is in the node's
  // RAM anyway, and otherwise with decline_adapter.
  std::vector<std::string> welcome_adapters;
  std::vector<std::string> loaded_adapters;  // now in the pool
  std::vector<std::string> evicted_adapters;

  bool empty() const {
    return updates.empty() && wanted_adapters.empty() && welcome_adapters.empty() &&
           loaded_adapters.empty() && evicted_adapters.empty();
  }
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int64_t queued_tokens = 0;  // prompt tokens not yet computed
  // free + kv + cached + adapter = total
  int total_pages = 0;
  int free_pages = 0;
  int kv_pages = 0;      // of running requests
  int cached_pages = 0;  // prefixes that no request uses now
  int adapter_pages = 0;
  int adapters_resident = 0;
  // Since the start:
  uint64_t completed = 0;
  uint64_t steps = 0;
  uint64_t preemptions = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_prompt_tokens = 0;
  uint64_t generated_tokens = 0;
  uint64_t drafted_tokens = 0;
  uint64_t accepted_tokens = 0;  // of those
  uint64_t adapter_hits = 0;     // requests that found their adapter in the pool
  uint64_t adapter_misses = 0;
  int most_adapters_in_step = 0;  // the base counts as one
};

}  // namespace troupe
