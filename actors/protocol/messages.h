#pragma once

// Every message that may cross between processes. Fields and alternatives have the names and order of
// schema/cluster.capnp. "→" gives the answer to a message that is a question; any may also be a Failure.
//
// A peer is a process: a node or a client. A content is an adapter's hash.

#include <algorithm>
#include <variant>

#include "runtime/policy/prefixes.h"
#include "runtime/transfer/ticket.h"
#include "troupe/client.h"

namespace troupe::wire {

using client::Done;
using client::Failure;
using client::NodeState;
using client::StatusQuery;
using client::TokenId;

// The head's name as a peer. Another node's is new with each start. With etcd, it names a second peer within
// the process that leads.
inline const std::string kHead = "<head>";
// What a client calls the front that it reached.
inline const std::string kAnyFront = "<front>";

// Half of what a message may have.
inline constexpr size_t kMaxListBytes = 16 << 20;

inline size_t bytes_in_list(const client::Adapter& adapter) {
  return 400 + adapter.name.size() + adapter.source.size() + adapter.note.size();
}

inline bool lists(const StatusQuery& query, const std::string& content) {
  if (!query.adapters) return false;
  return query.fingerprints.empty() || std::ranges::count(query.fingerprints, content) > 0;
}

struct Contents {
  std::vector<std::string> hashes;
};

// What a front must know to serve an adapter. With no fingerprint: the base model.
struct Version {
  client::Adapter adapter;
  int vocab = 0;
  std::string text;  // the hash of its text files; empty if it has none
};

// Of one name: those that answer, oldest first.
struct Versions {
  std::vector<Version> versions;
};

struct Releases {
  std::vector<Versions> names;
};

struct Files {
  std::vector<client::File> files;
};

struct GenerationUpdate {
  uint64_t generation = 0;
  client::Update update;
};

struct ToClient {
  std::vector<GenerationUpdate> updates;
};

// To the scheduler.

struct WorkerCard {
  int max_context = 0;
  int max_running = 0;
  int64_t pool_tokens = 0;
  std::string group;  // empty if it works alone
  int shard = 0;      // only shard 0 takes requests
  int shards = 1;

  bool operator==(const WorkerCard&) const = default;
};

// What all nodes must share.
struct Identity {
  std::string version;
  std::string ucx_version;
  std::string architecture;
  std::string weights;  // empty on a node with no workers
};

struct Member {
  std::string name;
  std::string peer;
  client::Address address;
  int pid = 0;
  NodeState state = NodeState::starting;
  bool front = false;
  bool standby = false;
  std::vector<WorkerCard> workers;
};

struct WorkerAddress {
  std::string peer;
  int slot = 0;
  int64_t pool_tokens = 0;  // only in the answer to Place
};

struct Join {  // → Contents: the hottest
  Member member;
  Identity identity;
};

struct SetState {  // → Done
  NodeState state = NodeState::ready;
};

struct Change {
  std::string content;
  bool held = false;
};

struct WorkerReport {
  int slot = 0;
  int running = 0;
  int waiting = 0;
  int64_t queued_tokens = 0;
  float pool_pressure = 0;
  float longest_wait = 0;  // in seconds
  std::vector<Change> changes;
};

// A change also ends the node's fetch of that content.
struct CacheReport {
  std::vector<Change> changes;
};

struct Place {  // → WorkerAddress
  std::string content;
  uint64_t bytes = 0;
  int tokens = 0;
  std::vector<PrefixMark> prefixes;
  std::string avoid;      // a peer
  bool resuming = false;  // then a draining node is better than none
  int least_context = 0;
  int64_t least_pool_tokens = 0;
};

struct Locate {  // → the peer whose cache to fetch from, or "" for the store
  std::string content;
  std::vector<std::string> tried;
};

// No name and no request uses the content any more.
struct Forget {
  std::string content;
};

// A name's requests now go to `content`, so the nodes that hold `earlier` will soon need it.
struct Succeed {
  std::string earlier;
  std::string content;
};

struct Drain {  // → Done
  std::string node;
};

struct ShutDown {  // → Done
  int64_t grace_ms = 0;
};

using ToScheduler =
    std::variant<Drain, ShutDown, Join, SetState, WorkerReport, CacheReport, Place, Locate, Forget, Succeed>;

// To the store.

struct Resolve {  // → Versions
  client::Model model;
  std::optional<client::Blend> blend;
  client::Caller caller;
};

struct UploadChunk {  // → Done
  uint64_t upload = 0;
  uint64_t sent_before = 0;  // bytes of all files, so that a gap is noticed
  client::File part;         // is appended to the file of that name
  client::Caller caller;
};

struct AddAdapter {  // → Adapter
  client::NewAdapter adapter;
  uint64_t upload = 0;  // if not 0, it has brought the files
  client::Caller caller;
};

struct RollBack {  // → Adapter
  std::string name;
  int version = 0;
  client::Caller caller;
};

struct RemoveAdapter {  // → Done
  std::string name;
  client::Caller caller;
};

struct GetHistory {  // → AdapterHistory
  std::string name;
};

// From a front, which then hears of every change of a name.
struct Subscribe {  // → Releases: those in recent use, and those of `known` that still stand
  Releases known;
};

struct OfferContent {  // → Ticket
  std::string content;
  bool text_only = false;  // its text files, as Files
};

// From a cache that has yet to make room for the content. Another cache that holds its pack can answer too.
struct Measure {  // → LoadSize
  std::string content;
};

struct LoadSize {
  uint64_t bytes = 0;  // AdapterSummary::load_bytes
};

struct ListAdapters {  // → AdapterPage, of the names that the caller may use
  client::AdapterQuery query;
  client::Caller caller;
};

struct SplitTraffic {  // → AdapterHistory
  std::string name;
  std::vector<client::VersionWeight> weights;
  client::Caller caller;
};

struct Annotate {  // → Adapter
  std::string name;
  int version = 0;
  std::string note;
  client::Caller caller;
};

// Nobody waits any more for the questions whose caller has this `call`.
struct Abandon {
  uint64_t call = 0;
};

using ToStore =
    std::variant<UploadChunk, AddAdapter, RollBack, RemoveAdapter, client::AdapterQuery, GetHistory, Resolve,
                 Subscribe, OfferContent, Measure, ListAdapters, SplitTraffic, Annotate, Abandon>;

// To the accounts.

struct ListTenants {  // → TenantList
  uint64_t known_revision = 0;
};

struct ChangeTenant {  // → the key
  client::TenantAction action = client::TenantAction::add;
  client::Tenant tenant;
  client::Caller caller;
};

// A front's unconfirmed reports are files in this form, which later releases must read.
struct ReportUsage {  // → Done
  uint64_t reporter = 0;
  int64_t sequence = 0;
  std::vector<client::UsageRow> rows;
};

struct AskUsage {  // → Usage
  client::UsageQuery query;
  client::Caller caller;
};

struct AskAudit {  // → AuditTrail
  client::AuditQuery query;
  client::Caller caller;
};

using ToAccounts = std::variant<ListTenants, ChangeTenant, ReportUsage, AskUsage, AskAudit, Abandon>;

// To the deputy of a node that may lead.

// From the leader: fetch this content, which is about to get a name.
struct Hold {  // → Done, once it is on the disk
  std::string content;
};

struct AskStanding {};  // → Standing

struct Standing {
  int epoch = 0;          // the latest that it knows of
  bool complete = false;  // it follows, and has all content
};

using ToDeputy = std::variant<Hold, OfferContent, AskStanding>;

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

// EngineRequest explains the fields.
struct Phrase {
  std::vector<TokenId> tokens;
};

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
  std::string vocabulary;  // then the hash of the one that its front has for it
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
  Versions live;  // none: ask again
};

struct WhichInUse {  // → Contents: those that open requests use
  Contents contents;
};

struct CountRequests {};  // → how many are open

struct FlushUsage {};  // → Done

struct AskVocabulary {  // → Vocabulary
  uint64_t request = 0;
};

struct Vocabulary {
  std::string packed;
};

// In a pause new requests wait, and those that have begun are either finishing or frozen.
enum class Flow { open, finishing, frozen };

// What a tenant's steering has come to. Each front has a copy, and the higher numbers win.
struct Gate {
  std::string tenant;
  uint64_t turn = 0;  // counts the changes of `flow`
  Flow flow = Flow::open;
  uint64_t cache_epoch = 0;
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

// Between peers.

struct Hello {
  std::string from;
  std::string to;
  int epoch = 0;  // of the latest leader that the sender knows of
};

struct Welcome {};

// The sender has ended the link.
struct Goodbye {
  std::string cause;
};

using Answer = std::variant<Failure, Done, std::string, int, Contents, client::Adapter, client::AdapterPage,
                            client::AdapterHistory, client::ModelInfo, client::Tokenized, client::Status,
                            client::NodeStatus, client::CacheStatus, client::WorkerStatus, Version, Versions,
                            WorkerAddress, Ticket, TileOffer, LoadSize, Releases, client::TenantList,
                            client::Usage, client::AuditTrail, Vocabulary, client::Steered, Gate, Standing>;

using Body = std::variant<Hello, Welcome, Goodbye, Answer, ToClient, ToFront, ToAgent, ToScheduler, ToStore,
                          ToCache, ToWorker, ToAccounts, ToDeputy>;

struct Envelope {
  uint64_t call = 0;  // if not 0, pairs a question with its answer
  Body body;
};

}  // namespace troupe::wire
