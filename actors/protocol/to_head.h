#pragma once

// Messages to the head's three actors, and to the deputy of a node that may run them.

#include <variant>

#include "actors/protocol/basics.h"
#include "runtime/policy/prefixes.h"

namespace troupe::wire {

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

struct Join {  // → Contents: the most popular, to warm up with
  Member member;
  Identity identity;
};

struct SetState {  // → Done
  NodeState state = NodeState::ready;
};

// A pool or a cache has gained or lost a content.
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

// Which worker should take this request? A front answers in the scheduler's place while the head is away.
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

// What does this name or blend stand for? What is missing is imported.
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

// A bare AdapterQuery comes only from older clients. It means ListAdapters with all rights.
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
  int epoch = 0;          // the latest that the deputy knows of
  bool complete = false;  // it follows, and has all content
};

using ToDeputy = std::variant<Hold, OfferContent, AskStanding>;

}  // namespace troupe::wire
