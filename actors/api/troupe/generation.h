#pragma once

// A request and its answer. The order of each struct's fields is that of schema/client.capnp.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/adapters.h"
#include "troupe/error.h"

namespace troupe::client {

using TokenId = int32_t;

enum class ToolChoice {
  unread,     // the tools are shown to the model, and its answer is plain text
  automatic,  // it may call them. If any is `strict`, a grammar makes each call fit its tool's schema.
  required,   // it must call at least one, and every call fits
};

// What the model's chat template renders. The strings hold JSON.
struct Chat {
  std::string messages;         // [{"role": "user", "content": "..."}, ...]
  std::string tools;            // a list, or empty
  std::string template_kwargs;  // an object, or empty
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  // Unless it is `unread`, the answer's text keeps the special tokens that mark calls.
  ToolChoice tool_choice = ToolChoice::unread;
  std::string only_tool;  // with `required`: the one to call, once
  bool parallel_calls = true;
  // The text keeps the special tokens that mark thinking, and a grammar binds only what follows the thinking.
  bool separate_thinking = false;
  std::optional<int> max_thinking_tokens;  // needs `separate_thinking`
};

// For Prompt::truncate: as many tokens as the context has room for beside max_tokens.
inline constexpr int kTruncateToFit = -1;

// One of `chat`, `token_ids` and `text`.
struct Prompt {
  std::string text;
  std::vector<TokenId> token_ids;
  std::optional<Chat> chat;
  std::optional<bool> add_special_tokens;  // such as BOS; unset: for text, but not for chat
  int truncate = 0;                        // keep only the last so many tokens; 0: all
};

struct LogitBias {
  TokenId token = 0;
  float bias = 0;
};

struct Sampling {
  float temperature = 1;  // 0: always the most likely token
  int top_k = 0;          // 0: all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::optional<uint64_t> seed;  // unset: a random one, given in Start
  std::vector<LogitBias> logit_bias;
};

// Each setting that is true here gives way to the adapter's generation_config.json, if that has it.
struct FileDefaults {
  bool temperature = false;
  bool top_k = false;
  bool top_p = false;
  bool min_p = false;
  bool repetition_penalty = false;
  bool max_tokens = false;  // as far as the context goes
  bool from_base = false;   // or else to the base model's
};

enum class ConstraintKind {
  json_schema,
  json_object,  // any
  regex,
  choice,
  grammar,         // EBNF as in GBNF, or Lark
  structural_tag,  // XGrammar's
};

// What an answer must fit, unless it ends at its length or calls tools. What can't be enforced is refused.
struct Constraint {
  ConstraintKind kind = ConstraintKind::json_schema;
  std::string text;  // the schema, regex, grammar or tag
  std::vector<std::string> choices;
  bool fixed_whitespace = false;     // JSON has one space after each comma and colon, and no other
  std::string whitespace_pattern;    // or else what this regex matches, in each gap
  std::string field = "constraint";  // what a refusal calls it
};

// The last two are read from the prompt's last token. They come in Finish::values, and nothing is generated.
enum class Output {
  tokens,
  scores,  // the logits of a classifier: an adapter of task_type SEQ_CLS
  vector,  // the last hidden state, after the final norm
};

struct Request {
  Model model;
  std::optional<Blend> blend;  // in place of `model`
  Prompt prompt;
  Sampling sampling;
  // Unset: until the context is full. 0 only scores the prompt. More than fits the context is refused.
  std::optional<int> max_tokens;
  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;  // beside the model's own
  bool ignore_eos = false;              // the model's own stop tokens don't stop it
  bool include_stop = false;            // the text ends with the stop string or token, not before it
  bool skip_special_tokens = true;
  int top_logprobs = 0;  // at most 100
  bool score_prompt = false;
  std::string tenant;  // tenants with work share each batch in proportion to their weights
  float tenant_weight = 1;
  std::string cache_salt;  // only requests with the same salt share cached prefixes
  std::string id;          // names the request in the logs
  // Answers from one version of the adapter, with seeds seed, seed + 1, ... At most 128.
  int n = 1;
  int priority = 0;  // among its tenant's requests; the lowest goes first
  std::string user;  // where a name's traffic is split, requests with the same user stay on one side
  bool continues_call = false;  // a later prompt of one call: its tokens are billed, but no further request
  FileDefaults file_defaults;
  int min_tokens = 0;                      // nothing stops it before so many
  std::vector<TokenId> allowed_token_ids;  // empty: all
  // The answer has none of them as the tokenizer would spell it, with or without a space before it.
  std::vector<std::string> bad_words;
  std::optional<Constraint> constraint;
  bool lower_max_tokens = false;  // to what fits the context, in place of a refusal
  // Text that the answer will probably be, in whole or in part. It changes only the speed.
  std::string prediction;
  // Generated tokens' log-probabilities are of what they are drawn from: after penalties, temperature and
  // filters. An alternative that is filtered out has minus infinity.
  bool processed_logprobs = false;
  Output output = Output::tokens;
  std::string handle;  // a second name by which Steering can abort it, beside `id`
};

// A token by itself.
struct Piece {
  TokenId id = 0;
  std::string bytes;  // may be part of a character; empty if the tokenizer lacks the id
  std::string text;   // the same as valid UTF-8, with U+FFFD for a broken character
  bool special = false;
  float logprob = 0;  // the model's own, unless Request::processed_logprobs is set
};

struct Token {
  Piece piece;
  // What it adds to the answer: whole characters, and nothing that may yet become a stop string.
  std::string delta;
  std::vector<Piece> top;  // most likely first
  int rank = 0;            // of a prompt's token: one more than the tokens that are likelier
};

struct Start {
  std::string fingerprint;  // the content of the adapter that answers, or "base"
  std::vector<TokenId> prompt_token_ids;
  uint64_t seed = 0;
  int version = 0;        // of the adapter; 0 for the base model and a blend
  std::string call_form;  // of a chat whose calls are read: how the model writes them, such as "hermes"
  bool calls_are_bound = false;  // by a grammar, to that form
  std::string open_thinking;     // if the prompt has begun the model's thinking: the mark that will end it
  std::vector<std::string> warnings;
};

enum class FinishReason { length, stop_token, stop_string, aborted };

struct Finish {
  FinishReason reason = FinishReason::length;
  std::string stop_string;  // the one that matched
  int prompt_tokens = 0;
  int cached_tokens = 0;     // of the prompt
  int generated_tokens = 0;  // with the stop token
  int steps = 0;             // that gave those; fewer, where drafts were accepted
  int accepted_prediction_tokens = 0;
  int rejected_prediction_tokens = 0;  // tried in vain; they are neither generated nor billed
  std::vector<float> values;           // the scores or the vector
};

// News of one of a request's n answers. Its first update has `start`, once the request is found valid and
// before it queues. Its last has `finish`, together with the last token. A `failure` may come at any point,
// and ends all n.
struct Update {
  int choice = 0;  // which answer
  std::optional<Start> start;
  // With score_prompt: the whole prompt, once, no later than the first token. Its first token has no score.
  std::vector<Token> prompt;
  std::vector<Token> tokens;
  std::optional<Finish> finish;
  std::optional<Failure> failure;
  bool last = false;  // of the whole request
};

// A whole answer, of a request with n = 1.
struct Completion {
  Start start;
  std::vector<Token> prompt;
  std::vector<Token> tokens;
  std::string text;
  Finish finish;
};

enum class SteeringAction {
  none,
  // After a pause, new requests wait. The three differ in what becomes of those that have begun.
  pause_and_abort,
  pause_and_wait,  // they finish, and then the call returns
  pause_and_keep,  // they stand still, and later go on with the version that they had
  resume,
  abort,
};

// An order for all of one tenant's requests, on every front.
struct Steering {
  SteeringAction action = SteeringAction::none;
  std::vector<std::string> ids;  // of the requests to abort; empty: all
  bool forget_prefixes = false;  // later requests find nothing cached from earlier ones
  std::string tenant;            // as in Request
};

struct Steered {
  bool paused = false;
  int aborted = 0;  // requests, each with its n answers
};

struct Tokenized {
  std::vector<TokenId> token_ids;
  std::vector<Piece> pieces;  // if asked for
  int max_context = 0;
};

}  // namespace troupe::client
