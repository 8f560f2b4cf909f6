#pragma once

// Troupe's client. Each call has a blocking form, which throws an Error, and a callback form, which neither
// blocks nor throws. Callbacks run one at a time on the client's own thread, and must not block.

#include <chrono>
#include <filesystem>
#include <memory>

#include "troupe/adapters.h"
#include "troupe/error.h"
#include "troupe/generation.h"
#include "troupe/status.h"
#include "troupe/tenants.h"

namespace troupe::client {

// PEM files. The certificate is signed by the cluster's own authority.
struct Credentials {
  std::filesystem::path authority;
  std::filesystem::path certificate;
  std::filesystem::path key;
};

struct Address {
  std::string host;
  int port = 0;
};

struct Endpoint {
  std::vector<Address> addresses;  // of front nodes; the first that answers is used
  Credentials credentials;
};

// The running cluster that a nodes.yaml, or its state_dir, describes.
Endpoint find_cluster(const std::filesystem::path& nodes_yaml_or_state_dir);

// The files of an adapter's folder on this machine, for NewAdapter::files.
std::vector<File> read_adapter_folder(const std::filesystem::path& folder);

class Connection;

// Names a running request. Dropping it does not cancel the request.
class Generation {
 public:
  Generation() = default;
  Generation(std::weak_ptr<Connection> connection, uint64_t id);

  // Frees what the request holds. No last update follows, though one already on its way may still arrive.
  void cancel() const;

 private:
  std::weak_ptr<Connection> connection_;
  uint64_t id_ = 0;
};

// A request's updates, to read in a loop. Destroying it cancels the request.
class Stream {
 public:
  // A reader that falls further behind loses its request.
  static constexpr size_t kMaxUnreadTokens = 65536;

  Stream(Stream&&) = default;
  Stream& operator=(Stream&&) = delete;
  ~Stream();

  // Waits for the next update; nothing after the last, or after cancel(). A failure is thrown.
  std::optional<Update> next();
  // Any thread may call it.
  void cancel();

 private:
  friend class Client;
  struct Buffer;
  Stream(std::shared_ptr<Buffer> buffer, Generation generation);

  std::shared_ptr<Buffer> buffer_;
  Generation generation_;
};

// Any thread may use it. Copies share one connection, which closes with the last of them. If the connection
// breaks, open calls fail as unavailable and the next call connects again.
class Client {
 public:
  explicit Client(const Endpoint& endpoint);
  explicit Client(const std::filesystem::path& nodes_yaml_or_state_dir)
      : Client(find_cluster(nodes_yaml_or_state_dir)) {}
  explicit Client(std::shared_ptr<Connection> connection);

  // A client on the same connection, for a server that passes its own callers' calls on.
  Client on_behalf_of(Caller caller) const;
  // For such a client whose caller has left: the work for its open questions is dropped, unless it has begun.
  // Changes are still made, and a generation has its own cancel().
  void abandon() const;

  Generation generate(Request request, std::function<void(Update)> on_update) const;
  Stream stream(Request request) const;
  Completion complete(Request request) const;
  // A pause that is not renewed ends after an hour.
  void steer(Steering order, Callback<Steered> done) const;
  Steered steer(Steering order) const;

  void tokenize(Model model, Prompt prompt, bool with_pieces, Callback<Tokenized> done) const;
  Tokenized tokenize(Model model, Prompt prompt, bool with_pieces = false) const;
  void detokenize(Model model, std::vector<TokenId> ids, bool skip_special, Callback<std::string> done) const;
  std::string detokenize(Model model, std::vector<TokenId> ids, bool skip_special = false) const;
  void model_info(Model model, Callback<ModelInfo> done) const;
  ModelInfo model_info(Model model = {}) const;

  // When a change is acknowledged, every later request sees it. Running requests keep their version.
  void add_adapter(NewAdapter adapter, Callback<Adapter> done) const;
  Adapter add_adapter(NewAdapter adapter) const;
  // The same with these files too, of which it makes no copy.
  void upload_adapter(NewAdapter adapter, std::vector<FileView> files, Callback<Adapter> done) const;
  // Points the name at an earlier version; 0: the one that was live before.
  void roll_back_adapter(std::string name, int version, Callback<Adapter> done) const;
  Adapter roll_back_adapter(std::string name, int version = 0) const;
  // Shares the name's requests among versions, by their weights. A single one makes that version live.
  void split_traffic(std::string name, std::vector<VersionWeight> weights,
                     Callback<AdapterHistory> done) const;
  AdapterHistory split_traffic(std::string name, std::vector<VersionWeight> weights) const;
  void annotate_adapter(std::string name, int version, std::string note, Callback<Adapter> done) const;
  Adapter annotate_adapter(std::string name, int version, std::string note) const;
  void remove_adapter(std::string name, Callback<Done> done) const;
  void remove_adapter(std::string name) const;
  void list_adapters(AdapterQuery query, Callback<AdapterPage> done) const;
  AdapterPage list_adapters(AdapterQuery query = {}) const;
  void adapter_history(std::string name, Callback<AdapterHistory> done) const;
  AdapterHistory adapter_history(std::string name) const;

  // Returns the key, of an action that sets one. If the tenant has none, one is made.
  void change_tenant(TenantAction action, Tenant tenant, Callback<std::string> done) const;
  std::string change_tenant(TenantAction action, Tenant tenant) const;
  // Fails within about a second if the head is away.
  void list_tenants(uint64_t known_revision, Callback<TenantList> done) const;
  TenantList list_tenants() const;
  // Up to this moment, of every front that answers.
  void usage(UsageQuery query, Callback<Usage> done) const;
  Usage usage(UsageQuery query = {}) const;
  void audit_trail(AuditQuery query, Callback<AuditTrail> done) const;
  AuditTrail audit_trail(AuditQuery query = {}) const;

  // Asks every node now. One that doesn't answer in time shows as down.
  void status(StatusQuery query, Callback<Status> done) const;
  Status status(StatusQuery query = {}) const;
  // Moves the node's requests to other workers, or with no other lets them finish, and then stops the node.
  void drain(std::string node, Callback<Done> done) const;
  void drain(std::string node) const;
  // Refuses new requests, gives running ones `grace` to finish, and then stops every node.
  void shut_down(std::chrono::milliseconds grace, Callback<Done> done) const;
  void shut_down(std::chrono::milliseconds grace) const;

 private:
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<const Caller> caller_;
};

}  // namespace troupe::client
