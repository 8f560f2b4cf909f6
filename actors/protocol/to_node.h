#pragma once

// Messages to a node's agent, its cache and its workers.

#include "actors/protocol/to_head.h"
#include "runtime/transfer/ticket.h"

namespace troupe::wire {

// To a node's agent, which passes some on to the node's other actors.

struct MemberChanged {
  std::string name;
  std::optional<Member> member;  // absent: it has left
};

// A node gets the whole when it joins, and then the changes. Its agent passes on only changes.
struct Membership {
  std::vector<MemberChanged> changes;
  bool whole = false;
};

// Take no new requests from clients.
struct Settle {            // → how many requests are left
  bool hand_over = false;  // and give workers' requests back to their fronts
};

// From the node's own process: all its actors are there, or it is about to end.
struct Begin {};
struct Leave {};  // → Done

// From the scheduler: the node is drained, or the cluster shuts down.
struct Stop {};
// The head has admitted the node, and knows nothing of what it holds.
struct Joined {};

// From a new leader's node, so that nobody waits for the old one to time out. Also to each node that joins.
struct Elected {
  int epoch = 0;
  client::Address address;
};

using ToAgent = std::variant<Membership, StatusQuery, Forget, Settle, Begin, Leave, Stop, Elected>;

// To a cache.

struct OfferPack {  // → Ticket
  std::string content;
};

// The same, for a receiver that lands the pack's tiles in a pool, and so can't look into them.
struct OfferTiles {  // → TileOffer
  std::string content;
};

struct TileOffer {
  Ticket ticket;  // for the whole pack
  uint64_t tiles_offset = 0;
  uint64_t checksum = 0;  // kernels::tile_checksum
  std::string sites;      // the directory's entries
  int vocab = 0;
  std::vector<TokenId> invocation;
};

// Fetch these before any request needs them.
struct Warm {  // → Done
  Contents contents;
};

// Another node keeps the content: evict it first.
struct Demote {
  std::string content;
};

using ToCache =
    std::variant<OfferPack, Warm, Demote, Forget, StatusQuery, Joined, Membership, OfferTiles, Measure>;

// To a worker.

struct Phrase {
  std::vector<TokenId> tokens;
};

// EngineRequest explains the fields.
struct Job {
  std::vector<TokenId> tokens;
  int prompt_length = 0;
  int max_new_tokens = 0;
  std::string content;
  client::Sampling sampling;
  std::vector<TokenId> stop_tokens;
  int top_logprobs = 0;
  bool score_prompt = false;
  std::string tenant;
  float tenant_weight = 1;
  std::string cache_salt;
  int priority = 0;
  int min_tokens = 0;
  std::vector<TokenId> allowed_tokens;
  std::vector<Phrase> banned_phrases;
  std::string grammar;     // a structural tag, or empty
  std::string vocabulary;  // with a grammar: the hash of the answer to AskVocabulary
  std::vector<TokenId> prediction;
  bool processed_logprobs = false;
  client::Output output = client::Output::tokens;
};

struct Submit {
  uint64_t request = 0;  // unique at its front
  int attempt = 0;
  std::string name;  // of the adapter, for status
  Job job;
};

struct Withdraw {
  uint64_t request = 0;
};

// From a group's leader to each other shard.
struct Invite {  // → Done
  int slot = 0;  // the leader's
  Ticket steps;
  Ticket packs;
};

using WorkerMessage = std::variant<Submit, Withdraw, Settle, Forget, StatusQuery, Joined, Membership, Invite>;

struct ToWorker {
  int slot = 0;
  WorkerMessage message;
};

}  // namespace troupe::wire
