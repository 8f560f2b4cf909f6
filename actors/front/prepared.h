#pragma once

#include "actors/protocol/messages.h"
#include "runtime/text/model_text.h"
#include "runtime/text/stop_matcher.h"

namespace troupe {

using TextPointer = std::shared_ptr<const ModelText>;

inline constexpr int kMaxChoices = 128;

struct Account;

// How a request's constraint, tools and thinking are enforced and shown with its model.
struct Guidance {
  std::string grammar;       // empty: none
  std::string vocabulary;    // with a grammar: the hash of the packed vocabulary
  bool shows_calls = false;  // their marks stay in the text
  bool shows_thinking = false;
  client::Start start;  // only the fields about calls and thinking, and the warnings
};

// The parts of a request that its tokenizer has worked on.
struct Encoded {
  std::vector<client::TokenId> prompt;
  std::vector<wire::Phrase> banned_phrases;
  bool starts_text = false;  // the answer doesn't continue the prompt's text
  Guidance guidance;
  std::vector<client::TokenId> prediction;
};

// A request that is tokenized and found valid. Its n answers share it.
struct Prepared {
  client::Request request;  // without its prompt
  wire::Version version;
  TextPointer text;
  wire::Job job;  // the first attempt at the first answer
  std::vector<PrefixMark> prefixes;
  StopMatcher stops;
  bool starts_text = false;
  Guidance guidance;  // its grammar and vocabulary have moved to `job`
  std::shared_ptr<Account> account;
  // Only its lane touches these.
  mutable bool prompt_billed = false;
  mutable std::vector<client::Token> scored_prompt;  // the first answer's, for the others
};

size_t bytes_of(const client::Prompt& prompt);
size_t bytes_of(const client::Constraint& constraint);

// Refuses what is beyond the limits in docs/limits.md, before any work is spent on it.
void check_limits(const client::Request& request);
void check_limits(const client::Prompt& prompt);
void check_limits(const client::Steering& order);

// Refuses, by its field, a setting that is out of range or a request that can't fit the context.
// `request` has a seed by now.
Prepared prepare(client::Request request, Encoded encoded, wire::Version version, TextPointer text,
                 int max_context);

}  // namespace troupe
