#pragma once

// Messages to a front, and from a front to its clients.

#include "actors/protocol/to_node.h"

namespace troupe::wire {

// To a front.

struct Generate {           // → Done at once, and then ToClient messages
  uint64_t generation = 0;  // unique at its client
  client::Request request;
  client::Caller caller;
};

struct Cancel {
  uint64_t generation = 0;
};

struct Tokenize {  // → Tokenized
  client::Model model;
  client::Prompt prompt;
  bool with_pieces = false;
  client::Caller caller;
};

struct Detokenize {  // → the text
  client::Model model;
  std::vector<TokenId> tokens;
  bool skip_special = false;
  client::Caller caller;
};

struct DescribeModel {  // → ModelInfo
  client::Model model;
  client::Caller caller;
};

struct Alternative {
  TokenId token = 0;
  float logprob = 0;
};

struct Scored {
  int position = 0;
  TokenId token = 0;
  float logprob = 0;
  std::vector<Alternative> top;
  bool drafted = false;
  bool predicted = false;
  int rank = 0;
};

enum class Ending { none, finished, handed_over, failed, group_broke, pool_too_small };

struct Progress {
  uint64_t request = 0;
  int attempt = 0;
  std::vector<Scored> tokens;
  int cached_tokens = 0;
  Ending ending = Ending::none;
  std::optional<Failure> failure;
  int rejected_predictions = 0;
  std::vector<float> values;
};

// All that one step of one worker did for this front.
struct Step {
  std::vector<Progress> progress;
};

struct NameChanged {  // → Done
  std::string name;
  Versions live;  // empty: forget the name, and ask the store when it is next used
};

struct WhichInUse {  // → Contents: those that open requests use
  Contents contents;
};

struct CountRequests {};  // → how many are open

struct FlushUsage {};  // → Done, once the head has the front's usage or has failed to take it

// From a worker, which has no tokenizer, for a request with a grammar.
struct AskVocabulary {  // → Vocabulary
  uint64_t request = 0;
};

struct Vocabulary {
  std::string packed;
};

// In a pause new requests wait, and those that have begun are either finishing or frozen.
enum class Flow { open, finishing, frozen };

// Whether a tenant is paused, and which cached prefixes it may find. Each front has a copy. Where two differ,
// the higher `turn` and the higher `cache_epoch` win.
struct Gate {
  std::string tenant;
  uint64_t turn = 0;  // counts the changes of `flow`
  Flow flow = Flow::open;
  uint64_t cache_epoch = 0;  // counts the resets of its prefix cache

  bool operator==(const Gate&) const = default;
};

struct AskGate {  // → Gate
  std::string tenant;
};

struct SetGates {  // → how many requests the order has aborted
  std::vector<Gate> gates;
  client::Steering order;
};

// A client's Steering is answered with Steered. A front passes a client's ToStore, ToScheduler and ToAccounts
// on to the head.
using ToFront =
    std::variant<Generate, Cancel, Tokenize, Detokenize, DescribeModel, StatusQuery, ToStore, ToScheduler,
                 Step, Place, NameChanged, WhichInUse, Membership, Settle, CountRequests, Joined, ToAccounts,
                 Abandon, FlushUsage, AskVocabulary, client::Steering, AskGate, SetGates>;

// To a client.

struct GenerationUpdate {
  uint64_t generation = 0;
  client::Update update;
};

struct ToClient {
  std::vector<GenerationUpdate> updates;
};

}  // namespace troupe::wire
