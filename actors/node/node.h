#pragma once

// One node's actors, as the process that runs them sees them.

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/policy/scaling.h"
#include "troupe/client.h"

namespace troupe {

namespace etcd {
class Client;
}

struct ElectionSettings {
  std::shared_ptr<etcd::Client> etcd;
  // Its own among NodeSettings::head_addresses. It listens on that port while it leads.
  client::Address address;
  bool first = false;     // it brings its store to an etcd that has none
  int64_t log_bytes = 0;  // in etcd between snapshots; 0: as many as a snapshot has
};

struct HeadSettings {
  std::filesystem::path store_folder;
  std::vector<std::filesystem::path> adapter_dirs;
  std::string adapter_dirs_setting = "adapter_dirs";  // what a refused path's error tells the user to set
  std::optional<Autoscaling> autoscaling;
  std::string store_bucket;                  // empty: the content lies in store_folder
  std::optional<ElectionSettings> election;  // without one, it is the head for as long as it runs
};

struct NodeSettings {
  std::string name;
  std::string host = "127.0.0.1";  // the only interface it listens on, and where other nodes reach it
  int port = 0;                    // for actors; 0: any. A head must keep its port across restarts.
  int transfer_port = 0;           // for UCX; 0: any
  client::Credentials credentials;

  std::optional<HeadSettings> head;  // if this node runs the scheduler and the store, or may be elected to
  std::vector<client::Address> head_addresses;  // where the head may be, unless it is always here
  bool front = false;                           // takes clients' requests; the head always does
  bool standby = false;                         // autoscaling may stop it
  std::filesystem::path usage_folder;  // of a front: for usage that the head has not confirmed; empty: none

  std::filesystem::path model_folder;
  std::string model_name;              // in requests
  std::string model_source;            // the hub id or folder, to compare with what an adapter was trained on
  std::string chat_template;           // in place of the model's, unless empty
  bool random_weights = false;         // for benchmarks: the folder needs no weight files
  std::vector<EngineOptions> workers;  // one for each device
  // With tensor parallel, for each of `workers`: the name that its group's shards share across the cluster.
  std::vector<std::string> groups;
  // In place of `workers`: devices that each have a process, which joins under its device_process_name. This
  // node is ready when they are, reports for them and waits for their requests.
  std::vector<std::string> devices_elsewhere;
  Quantisation quantization = Quantisation::none;  // the same on every node
  size_t host_cache_bytes = 0;                     // 0: a quarter of the machine's RAM
  std::vector<std::string> grammar_command;        // starts a process that calls serve_grammars()

  std::chrono::milliseconds peer_timeout{2000};    // a peer that is silent this long counts as dead
  std::chrono::milliseconds step_timeout{300000};  // a step that runs this long counts as hung

  // Each is called at most once, on another thread, and must not block.
  // The node was drained or the cluster shut down: destroy the node, exit 0 and don't restart.
  std::function<void()> on_stop;
  // A device failed or hung, or an actor threw: end the process without destroying the node, and restart it.
  std::function<void(const std::string& cause)> on_failure;
};

class Node {
 public:
  // Listens, opens the store and loads the weights, which takes a while; then joins in the background, and
  // again whenever the head has been away. Throws an Error that names the cause, such as a port in use.
  explicit Node(NodeSettings settings);
  // Requests that still run here go on elsewhere; those that came in here fail.
  ~Node();

  int port() const;

  // True once the head has admitted the node and its workers serve, for which their groups must have formed.
  // Throws an Error if the head refused it.
  bool wait_until_ready(std::chrono::milliseconds timeout) const;

  // What its own actors say of it. Throws an Error if they don't answer.
  client::NodeStatus status() const;

  // Of a front: a client that needs no socket. Its calls fail as unavailable once the node is gone.
  client::Client client() const;

  // Of the head.
  void set_adapter_dirs(std::vector<std::filesystem::path> dirs);

  // Before a stop on a signal: takes no new work, hands its workers' requests to other nodes if there are
  // any, and waits until nothing runs here or `grace` has passed.
  void finish_requests(std::chrono::milliseconds grace);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace troupe
