@0xd1c4a7e3b95f2086;
# What a client and a front say to each other. actors/api/troupe/ explains each field.
#
# A struct's fields have the names and the order of the C++ struct's of the same name. An optional struct or
# list is a pointer that may be null, and an optional number is a list of at most one.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("troupe::schema");

enum FailureKind {
  invalid @0;
  notFound @1;
  conflict @2;
  forbidden @3;
  overloaded @4;
  unavailable @5;
  internal @6;
}

struct Failure {
  kind @0 :FailureKind;
  message @1 :Text;
  field @2 :Text;
}

struct Address {
  host @0 :Text;
  port @1 :Int32;
}

struct Model {
  name @0 :Text;
  source @1 :Text;
}

struct BlendPart {
  model @0 :Model;
  weight @1 :Float32;
}

struct Blend {
  parts @0 :List(BlendPart);
  method @1 :Text;
  density @2 :Float32;
  majoritySign @3 :Text;
}

struct File {
  name @0 :Text;
  bytes @1 :Data;
}

struct NewAdapter {
  name @0 :Text;
  source @1 :Text;
  files @2 :List(File);
  blend @3 :Blend;
  replace @4 :Bool;
  confined @5 :Bool;
  stage @6 :Bool;
  note @7 :Text;
}

struct Adapter {
  name @0 :Text;
  version @1 :Int32;
  fingerprint @2 :Text;
  source @3 :Text;
  bytes @4 :UInt64;
  created @5 :Int64;
  warnings @6 :List(Text);
  note @7 :Text;
  traffic @8 :Float64;
}

struct AdapterQuery {
  after @0 :Text;
  limit @1 :Int32;
}

struct AdapterPage {
  adapters @0 :List(Adapter);
  next @1 :Text;
}

struct AdapterHistory {
  versions @0 :List(Adapter);
  current @1 :Int32;
}

struct VersionWeight {
  version @0 :Int32;
  weight @1 :Float64;
}

struct ModelInfo {
  name @0 :Text;
  base @1 :Text;
  family @2 :Text;
  fingerprint @3 :Text;
  adapter @4 :Adapter;
  maxContext @5 :Int32;
  vocab @6 :Int32;
  stopTokenIds @7 :List(Int32);
  hasChatTemplate @8 :Bool;
  generationConfig @9 :Text;
}

enum ToolChoice {
  unread @0;
  automatic @1;
  required @2;
}

struct Chat {
  messages @0 :Text;
  tools @1 :Text;
  templateKwargs @2 :Text;
  addGenerationPrompt @3 :Bool;
  continueFinalMessage @4 :Bool;
  toolChoice @5 :ToolChoice;
  onlyTool @6 :Text;
  parallelCalls @7 :Bool;
  separateThinking @8 :Bool;
  maxThinkingTokens @9 :List(Int32);
}

struct Prompt {
  text @0 :Text;
  tokenIds @1 :List(Int32);
  chat @2 :Chat;
  addSpecialTokens @3 :List(Bool);
  truncate @4 :Int32;
}

struct LogitBias {
  token @0 :Int32;
  bias @1 :Float32;
}

struct Sampling {
  temperature @0 :Float32;
  topK @1 :Int32;
  topP @2 :Float32;
  minP @3 :Float32;
  repetitionPenalty @4 :Float32;
  frequencyPenalty @5 :Float32;
  presencePenalty @6 :Float32;
  seed @7 :List(UInt64);
  logitBias @8 :List(LogitBias);
}

struct FileDefaults {
  temperature @0 :Bool;
  topK @1 :Bool;
  topP @2 :Bool;
  minP @3 :Bool;
  repetitionPenalty @4 :Bool;
  maxTokens @5 :Bool;
  fromBase @6 :Bool;
}

enum ConstraintKind {
  jsonSchema @0;
  jsonObject @1;
  regex @2;
  choice @3;
  grammar @4;
  structuralTag @5;
}

struct Constraint {
  kind @0 :ConstraintKind;
  text @1 :Text;
  choices @2 :List(Text);
  fixedWhitespace @3 :Bool;
  whitespacePattern @4 :Text;
  field @5 :Text;
}

enum Output {
  tokens @0;
  scores @1;
  vector @2;
}

struct Request {
  model @0 :Model;
  blend @1 :Blend;
  prompt @2 :Prompt;
  sampling @3 :Sampling;
  maxTokens @4 :List(Int32);
  stop @5 :List(Text);
  stopTokenIds @6 :List(Int32);
  ignoreEos @7 :Bool;
  includeStop @8 :Bool;
  skipSpecialTokens @9 :Bool;
  topLogprobs @10 :Int32;
  scorePrompt @11 :Bool;
  tenant @12 :Text;
  tenantWeight @13 :Float32;
  cacheSalt @14 :Text;
  id @15 :Text;
  n @16 :Int32;
  priority @17 :Int32;
  user @18 :Text;
  continuesCall @19 :Bool;
  fileDefaults @20 :FileDefaults;
  minTokens @21 :Int32;
  allowedTokenIds @22 :List(Int32);
  badWords @23 :List(Text);
  constraint @24 :Constraint;
  lowerMaxTokens @25 :Bool;
  prediction @26 :Text;
  processedLogprobs @27 :Bool;
  output @28 :Output;
  handle @29 :Text;
}

struct Piece {
  id @0 :Int32;
  bytes @1 :Data;
  text @2 :Text;
  special @3 :Bool;
  logprob @4 :Float32;
}

struct Token {
  piece @0 :Piece;
  delta @1 :Text;
  top @2 :List(Piece);
  rank @3 :Int32;
}

struct Start {
  fingerprint @0 :Text;
  promptTokenIds @1 :List(Int32);
  seed @2 :UInt64;
  version @3 :Int32;
  callForm @4 :Text;
  callsAreBound @5 :Bool;
  openThinking @6 :Text;
  warnings @7 :List(Text);
}

enum FinishReason {
  length @0;
  stopToken @1;
  stopString @2;
  aborted @3;
}

struct Finish {
  reason @0 :FinishReason;
  stopString @1 :Text;
  promptTokens @2 :Int32;
  cachedTokens @3 :Int32;
  generatedTokens @4 :Int32;
  steps @5 :Int32;
  acceptedPredictionTokens @6 :Int32;
  rejectedPredictionTokens @7 :Int32;
  values @8 :List(Float32);
}

struct Update {
  choice @0 :Int32;
  start @1 :Start;
  prompt @2 :List(Token);
  tokens @3 :List(Token);
  finish @4 :Finish;
  failure @5 :Failure;
  last @6 :Bool;
}

enum SteeringAction {
  none @0;
  pauseAndAbort @1;
  pauseAndWait @2;
  pauseAndKeep @3;
  resume @4;
  abort @5;
}

struct Steering {
  action @0 :SteeringAction;
  ids @1 :List(Text);
  forgetPrefixes @2 :Bool;
  tenant @3 :Text;
}

struct Steered {
  paused @0 :Bool;
  aborted @1 :Int32;
}

struct Tokenized {
  tokenIds @0 :List(Int32);
  pieces @1 :List(Piece);
  maxContext @2 :Int32;
}

struct PoolStatus {
  totalBytes @0 :UInt64;
  freeBytes @1 :UInt64;
  kvBytes @2 :UInt64;
  cachedBytes @3 :UInt64;
  adapterBytes @4 :UInt64;
  pageBytes @5 :UInt64;
  totalTokens @6 :UInt64;
}

struct HeldAdapter {
  fingerprint @0 :Text;
  name @1 :Text;
  bytes @2 :UInt64;
}

struct WorkerStatus {
  device @0 :Text;
  progressing @1 :Bool;
  running @2 :Int32;
  waiting @3 :Int32;
  queuedTokens @4 :Int64;
  maxContext @5 :Int32;
  maxRunning @6 :Int32;
  weightBytes @7 :UInt64;
  pool @8 :PoolStatus;
  adaptersResident @9 :Int32;
  adapters @10 :List(HeldAdapter);
  runningAdapters @11 :List(Text);
  waitingAdapters @12 :List(Text);
  completed @13 :UInt64;
  steps @14 :UInt64;
  preemptions @15 :UInt64;
  promptTokens @16 :UInt64;
  cachedPromptTokens @17 :UInt64;
  generatedTokens @18 :UInt64;
  adapterHits @19 :UInt64;
  adapterMisses @20 :UInt64;
  mostAdaptersInStep @21 :Int32;
  workspaceBytes @22 :UInt64;
  graphBytes @23 :UInt64;
  group @24 :Text;
  shard @25 :Int32;
  shards @26 :Int32;
  bytesFromLeader @27 :UInt64;
}

struct CacheStatus {
  budgetBytes @0 :UInt64;
  usedBytes @1 :UInt64;
  adaptersCached @2 :Int32;
  adapters @3 :List(HeldAdapter);
  hits @4 :UInt64;
  peerFetches @5 :UInt64;
  storeFetches @6 :UInt64;
  failedFetches @7 :UInt64;
  bytesFetched @8 :UInt64;
  transport @9 :Text;
  directFetches @10 :UInt64;
}

enum NodeState {
  starting @0;
  ready @1;
  draining @2;
  drained @3;
  down @4;
}

struct NodeStatus {
  name @0 :Text;
  host @1 :Text;
  port @2 :Int32;
  pid @3 :Int32;
  state @4 :NodeState;
  head @5 :Bool;
  front @6 :Bool;
  openRequests @7 :Int32;
  cache @8 :CacheStatus;
  workers @9 :List(WorkerStatus);
}

struct StatusQuery {
  adapters @0 :Bool;
  fingerprints @1 :List(Text);
}

struct Status {
  model @0 :Text;
  version @1 :Text;
  headReachable @2 :Bool;
  healthy @3 :Bool;
  nodes @4 :List(NodeStatus);
}

struct Rights {
  adapters @0 :List(Text);
  sources @1 :List(Text);
}

struct Caller {
  tenant @0 :Text;
  weight @1 :Float32;
  rights @2 :Rights;
  user @3 :Text;
  via @4 :Text;
  call @5 :UInt64;
}

struct Tenant {
  name @0 :Text;
  key @1 :Text;
  adapters @2 :List(Text);
  requestsPerMinute @3 :Float64;
  weight @4 :Float64;
  admin @5 :Bool;
  sources @6 :List(Text);
  tokensPerMinute @7 :Float64;
  keyHash @8 :Text;
  revision @9 :UInt64;
}

enum TenantAction {
  add @0;
  update @1;
  rekey @2;
  remove @3;
}

struct TenantList {
  revision @0 :UInt64;
  tenants @1 :List(Tenant);
}

struct UsageQuery {
  tenant @0 :Text;
  adapter @1 :Text;
  since @2 :Int64;
  until @3 :Int64;
  byHour @4 :Bool;
}

struct UsageRow {
  tenant @0 :Text;
  adapter @1 :Text;
  hour @2 :Int64;
  requests @3 :Int64;
  promptTokens @4 :Int64;
  cachedTokens @5 :Int64;
  generatedTokens @6 :Int64;
}

struct Usage {
  rows @0 :List(UsageRow);
}

struct AuditQuery {
  subject @0 :Text;
  before @1 :Int64;
  limit @2 :Int32;
}

struct AuditLine {
  id @0 :Int64;
  time @1 :Int64;
  who @2 :Text;
  via @3 :Text;
  action @4 :Text;
  subject @5 :Text;
  detail @6 :Text;
}

struct AuditTrail {
  lines @0 :List(AuditLine);
}
