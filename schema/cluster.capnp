@0xa83b5d0c6e71f492;
# Every message that leaves a process is one Envelope. actors/protocol/ explains each field, and
# client.capnp says how the two correspond. A std::variant is a union, and an empty struct is Void.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("troupe::schema");
using C = import "client.capnp";

struct Envelope {
  call @0 :UInt64;
  body @1 :Body;
}

struct Body {
  union {
    hello @0 :Hello;
    welcome @1 :Void;
    goodbye @2 :Goodbye;
    answer @3 :Answer;
    toClient @4 :ToClient;
    toFront @5 :ToFront;
    toAgent @6 :ToAgent;
    toScheduler @7 :ToScheduler;
    toStore @8 :ToStore;
    toCache @9 :ToCache;
    toWorker @10 :ToWorker;
    toAccounts @11 :ToAccounts;
    toDeputy @12 :ToDeputy;
  }
}

struct Hello {
  from @0 :Text;
  to @1 :Text;
  epoch @2 :Int32;
}

struct Goodbye {
  cause @0 :Text;
}

struct Vocabulary {
  packed @0 :Data;
}

struct Answer {
  union {
    failure @0 :C.Failure;
    done @1 :Void;
    text @2 :Text;
    count @3 :Int32;
    contents @4 :Contents;
    adapter @5 :C.Adapter;
    page @6 :C.AdapterPage;
    history @7 :C.AdapterHistory;
    modelInfo @8 :C.ModelInfo;
    tokenized @9 :C.Tokenized;
    status @10 :C.Status;
    nodeStatus @11 :C.NodeStatus;
    cacheStatus @12 :C.CacheStatus;
    workerStatus @13 :C.WorkerStatus;
    version @14 :Version;
    versions @15 :Versions;
    worker @16 :WorkerAddress;
    ticket @17 :Ticket;
    tiles @18 :TileOffer;
    loadSize @19 :LoadSize;
    releases @20 :Releases;
    tenants @21 :C.TenantList;
    usage @22 :C.Usage;
    audit @23 :C.AuditTrail;
    vocabulary @24 :Vocabulary;
    steered @25 :C.Steered;
    gate @26 :Gate;
    standing @27 :Standing;
  }
}

struct Contents {
  hashes @0 :List(Text);
}

struct Version {
  adapter @0 :C.Adapter;
  vocab @1 :Int32;
  text @2 :Text;
}

struct Versions {
  versions @0 :List(Version);
}

struct Releases {
  names @0 :List(Versions);
}

struct Ticket {
  host @0 :Text;
  port @1 :Int32;
  secret @2 :Data;
  bytes @3 :UInt64;
  checksum @4 :List(UInt64);
}

struct Files {
  # An adapter's text files, as they travel over UCX.
  files @0 :List(C.File);
}

struct GenerationUpdate {
  generation @0 :UInt64;
  update @1 :C.Update;
}

struct ToClient {
  updates @0 :List(GenerationUpdate);
}

# The scheduler.

struct WorkerCard {
  maxContext @0 :Int32;
  maxRunning @1 :Int32;
  poolTokens @2 :Int64;
  group @3 :Text;
  shard @4 :Int32;
  shards @5 :Int32;
}

struct Identity {
  version @0 :Text;
  ucxVersion @1 :Text;
  architecture @2 :Text;
  weights @3 :Text;
}

struct Member {
  name @0 :Text;
  peer @1 :Text;
  address @2 :C.Address;
  pid @3 :Int32;
  state @4 :C.NodeState;
  front @5 :Bool;
  standby @6 :Bool;
  workers @7 :List(WorkerCard);
}

struct WorkerAddress {
  peer @0 :Text;
  slot @1 :Int32;
  poolTokens @2 :Int64;
}

struct Join {
  member @0 :Member;
  identity @1 :Identity;
}

struct SetState {
  state @0 :C.NodeState;
}

struct Change {
  content @0 :Text;
  held @1 :Bool;
}

struct WorkerReport {
  slot @0 :Int32;
  running @1 :Int32;
  waiting @2 :Int32;
  queuedTokens @3 :Int64;
  poolPressure @4 :Float32;
  longestWait @5 :Float32;
  changes @6 :List(Change);
}

struct CacheReport {
  changes @0 :List(Change);
}

struct PrefixMark {
  hash @0 :UInt64;
  tokens @1 :Int32;
}

struct Place {
  content @0 :Text;
  bytes @1 :UInt64;
  tokens @2 :Int32;
  prefixes @3 :List(PrefixMark);
  avoid @4 :Text;
  resuming @5 :Bool;
  leastContext @6 :Int32;
  leastPoolTokens @7 :Int64;
}

struct Locate {
  content @0 :Text;
  tried @1 :List(Text);
}

struct Forget {
  content @0 :Text;
}

struct Succeed {
  earlier @0 :Text;
  content @1 :Text;
}

struct Drain {
  node @0 :Text;
}

struct ShutDown {
  graceMs @0 :Int64;
}

struct ToScheduler {
  union {
    drain @0 :Drain;
    shutDown @1 :ShutDown;
    join @2 :Join;
    setState @3 :SetState;
    workerReport @4 :WorkerReport;
    cacheReport @5 :CacheReport;
    place @6 :Place;
    locate @7 :Locate;
    forget @8 :Forget;
    succeed @9 :Succeed;
  }
}

# The store.

struct Resolve {
  model @0 :C.Model;
  blend @1 :C.Blend;
  caller @2 :C.Caller;
}

struct UploadChunk {
  upload @0 :UInt64;
  sentBefore @1 :UInt64;
  part @2 :C.File;
  caller @3 :C.Caller;
}

struct AddAdapter {
  adapter @0 :C.NewAdapter;
  upload @1 :UInt64;
  caller @2 :C.Caller;
}

struct RollBack {
  name @0 :Text;
  version @1 :Int32;
  caller @2 :C.Caller;
}

struct RemoveAdapter {
  name @0 :Text;
  caller @1 :C.Caller;
}

struct GetHistory {
  name @0 :Text;
}

struct Subscribe {
  known @0 :Releases;
}

struct OfferContent {
  content @0 :Text;
  textOnly @1 :Bool;
}

struct Measure {
  content @0 :Text;
}

struct LoadSize {
  bytes @0 :UInt64;
}

struct ListAdapters {
  query @0 :C.AdapterQuery;
  caller @1 :C.Caller;
}

struct SplitTraffic {
  name @0 :Text;
  weights @1 :List(C.VersionWeight);
  caller @2 :C.Caller;
}

struct Annotate {
  name @0 :Text;
  version @1 :Int32;
  note @2 :Text;
  caller @3 :C.Caller;
}

struct Abandon {
  call @0 :UInt64;
}

struct ToStore {
  union {
    uploadChunk @0 :UploadChunk;
    addAdapter @1 :AddAdapter;
    rollBack @2 :RollBack;
    removeAdapter @3 :RemoveAdapter;
    list @4 :C.AdapterQuery;
    getHistory @5 :GetHistory;
    resolve @6 :Resolve;
    subscribe @7 :Subscribe;
    offerContent @8 :OfferContent;
    measure @9 :Measure;
    listAdapters @10 :ListAdapters;
    splitTraffic @11 :SplitTraffic;
    annotate @12 :Annotate;
    abandon @13 :Abandon;
  }
}

# The accounts.

struct ListTenants {
  knownRevision @0 :UInt64;
}

struct ChangeTenant {
  action @0 :C.TenantAction;
  tenant @1 :C.Tenant;
  caller @2 :C.Caller;
}

struct ReportUsage {
  reporter @0 :UInt64;
  sequence @1 :Int64;
  rows @2 :List(C.UsageRow);
}

struct AskUsage {
  query @0 :C.UsageQuery;
  caller @1 :C.Caller;
}

struct AskAudit {
  query @0 :C.AuditQuery;
  caller @1 :C.Caller;
}

struct ToAccounts {
  union {
    listTenants @0 :ListTenants;
    changeTenant @1 :ChangeTenant;
    reportUsage @2 :ReportUsage;
    askUsage @3 :AskUsage;
    askAudit @4 :AskAudit;
    abandon @5 :Abandon;
  }
}

# A node's agent.

struct MemberChanged {
  name @0 :Text;
  member @1 :Member;
}

struct Membership {
  changes @0 :List(MemberChanged);
  whole @1 :Bool;
}

struct Settle {
  handOver @0 :Bool;
}

struct Elected {
  epoch @0 :Int32;
  address @1 :C.Address;
}

struct ToAgent {
  union {
    membership @0 :Membership;
    inspect @1 :C.StatusQuery;
    forget @2 :Forget;
    settle @3 :Settle;
    begin @4 :Void;
    leave @5 :Void;
    stop @6 :Void;
    elected @7 :Elected;
  }
}

# A deputy.

struct Hold {
  content @0 :Text;
}

struct Standing {
  epoch @0 :Int32;
  complete @1 :Bool;
}

struct ToDeputy {
  union {
    hold @0 :Hold;
    offerContent @1 :OfferContent;
    askStanding @2 :Void;
  }
}

# A cache.

struct OfferPack {
  content @0 :Text;
}

struct OfferTiles {
  content @0 :Text;
}

struct TileOffer {
  ticket @0 :Ticket;
  tilesOffset @1 :UInt64;
  checksum @2 :UInt64;
  sites @3 :Data;
  vocab @4 :Int32;
  invocation @5 :List(Int32);
}

struct Warm {
  contents @0 :Contents;
}

struct Demote {
  content @0 :Text;
}

struct ToCache {
  union {
    offerPack @0 :OfferPack;
    warm @1 :Warm;
    demote @2 :Demote;
    forget @3 :Forget;
    inspect @4 :C.StatusQuery;
    joined @5 :Void;
    membership @6 :Membership;
    offerTiles @7 :OfferTiles;
    measure @8 :Measure;
  }
}

# A worker.

struct Phrase {
  tokens @0 :List(Int32);
}

struct Job {
  tokens @0 :List(Int32);
  promptLength @1 :Int32;
  maxNewTokens @2 :Int32;
  content @3 :Text;
  sampling @4 :C.Sampling;
  stopTokens @5 :List(Int32);
  topLogprobs @6 :Int32;
  scorePrompt @7 :Bool;
  tenant @8 :Text;
  tenantWeight @9 :Float32;
  cacheSalt @10 :Text;
  priority @11 :Int32;
  minTokens @12 :Int32;
  allowedTokens @13 :List(Int32);
  bannedPhrases @14 :List(Phrase);
  grammar @15 :Text;
  vocabulary @16 :Text;
  prediction @17 :List(Int32);
  processedLogprobs @18 :Bool;
  output @19 :C.Output;
}

struct Submit {
  request @0 :UInt64;
  attempt @1 :Int32;
  name @2 :Text;
  job @3 :Job;
}

struct Withdraw {
  request @0 :UInt64;
}

struct Invite {
  slot @0 :Int32;
  steps @1 :Ticket;
  packs @2 :Ticket;
}

struct WorkerMessage {
  union {
    submit @0 :Submit;
    withdraw @1 :Withdraw;
    settle @2 :Settle;
    forget @3 :Forget;
    inspect @4 :C.StatusQuery;
    joined @5 :Void;
    membership @6 :Membership;
    invite @7 :Invite;
  }
}

struct ToWorker {
  slot @0 :Int32;
  message @1 :WorkerMessage;
}

# A front.

struct Generate {
  generation @0 :UInt64;
  request @1 :C.Request;
  caller @2 :C.Caller;
}

struct Cancel {
  generation @0 :UInt64;
}

struct Tokenize {
  model @0 :C.Model;
  prompt @1 :C.Prompt;
  withPieces @2 :Bool;
  caller @3 :C.Caller;
}

struct Detokenize {
  model @0 :C.Model;
  tokens @1 :List(Int32);
  skipSpecial @2 :Bool;
  caller @3 :C.Caller;
}

struct DescribeModel {
  model @0 :C.Model;
  caller @1 :C.Caller;
}

struct Alternative {
  token @0 :Int32;
  logprob @1 :Float32;
}

struct Scored {
  position @0 :Int32;
  token @1 :Int32;
  logprob @2 :Float32;
  top @3 :List(Alternative);
  drafted @4 :Bool;
  predicted @5 :Bool;
  rank @6 :Int32;
}

enum Ending {
  none @0;
  finished @1;
  handedOver @2;
  failed @3;
  groupBroke @4;
  poolTooSmall @5;
}

struct Progress {
  request @0 :UInt64;
  attempt @1 :Int32;
  tokens @2 :List(Scored);
  cachedTokens @3 :Int32;
  ending @4 :Ending;
  failure @5 :C.Failure;
  rejectedPredictions @6 :Int32;
  values @7 :List(Float32);
}

struct Step {
  progress @0 :List(Progress);
}

struct NameChanged {
  name @0 :Text;
  live @1 :Versions;
}

struct WhichInUse {
  contents @0 :Contents;
}

struct AskVocabulary {
  request @0 :UInt64;
}

enum Flow {
  open @0;
  finishing @1;
  frozen @2;
}

struct Gate {
  tenant @0 :Text;
  turn @1 :UInt64;
  flow @2 :Flow;
  cacheEpoch @3 :UInt64;
}

struct AskGate {
  tenant @0 :Text;
}

struct SetGates {
  gates @0 :List(Gate);
  order @1 :C.Steering;
}

struct ToFront {
  union {
    generate @0 :Generate;
    cancel @1 :Cancel;
    tokenize @2 :Tokenize;
    detokenize @3 :Detokenize;
    describeModel @4 :DescribeModel;
    status @5 :C.StatusQuery;
    forStore @6 :ToStore;
    forScheduler @7 :ToScheduler;
    step @8 :Step;
    place @9 :Place;
    nameChanged @10 :NameChanged;
    whichInUse @11 :WhichInUse;
    membership @12 :Membership;
    settle @13 :Settle;
    countRequests @14 :Void;
    joined @15 :Void;
    forAccounts @16 :ToAccounts;
    abandon @17 :Abandon;
    flushUsage @18 :Void;
    askVocabulary @19 :AskVocabulary;
    steer @20 :C.Steering;
    askGate @21 :AskGate;
    setGates @22 :SetGates;
  }
}
