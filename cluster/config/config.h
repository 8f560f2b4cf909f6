#pragma once

// nodes.yaml as plain values. docs/configuration.md describes each key. Paths are absolute.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/config/values.h"
#include "cluster/http/options.h"
#include "runtime/source/source.h"
#include "runtime/store/etcd_options.h"

namespace troupe {

inline const Address kDefaultHttp{"127.0.0.1", 8000};

struct NodeConfig {
  std::string name;
  std::string host = "127.0.0.1";
  std::string ssh;                              // the destination for ssh; empty: `host`
  std::string state_dir;                        // on another machine; empty: under ~/.troupe
  std::vector<std::string> devices = {"auto"};  // or "cpu" and "cuda:N", one for each worker
  uint64_t pool_bytes = 0;                      // 0, here and below: chosen when the node starts
  double memory_fraction = 0;
  uint64_t host_cache_bytes = 0;
  int threads = 0;
  uint16_t port = 0;
  uint16_t transfer_port = 0;
  std::optional<Address> http;
  std::optional<Address> grpc;  // only beside `http`
  bool grpc_if_free = false;    // it is on by default, so a taken port is only a warning
  bool standby = false;         // started by autoscaling only
  bool head = false;            // with etcd, it may lead. The first node always may.
  uint16_t head_port = 0;       // on which it listens only while it leads

  bool has_auto_devices() const { return devices == NodeConfig().devices; }
};

// What all nodes have in common.
struct SharedConfig {
  std::string model;    // a folder or a hub id
  std::string name;     // in requests
  int max_context = 0;  // 0, here and below: the engine's choice
  int step_tokens = 0;
  int max_running = 0;
  int tensor_parallel = 1;
  std::string quantization = "none";
  std::string kv_cache = "bf16";
  bool speculation = true;
  bool prefix_cache = true;
  bool random_weights = false;
  double grace_seconds = 30;
  double peer_timeout_seconds = 2;
  double step_timeout_seconds = 300;
  bool json_logs = false;
  std::string log_level = "info";
  std::string chat_template;  // its text; empty: the model's

  ModelFiles model_files() const { return random_weights ? ModelFiles::text : ModelFiles::all; }
};

struct AutoscaleConfig {
  int min_workers = 1;
  int max_workers = 1;
  double queue_delay_seconds = 1;  // more than this asks for another worker
  double pool_pressure = 0.9;      // and so does this
  double start_timeout_seconds = 600;
  double up_after_seconds = 3;
  double down_after_seconds = 60;
  // Programs with their arguments, for machines that the file doesn't list.
  std::vector<std::string> start;
  std::vector<std::string> stop;
};

struct ClusterConfig {
  SharedConfig shared;
  std::filesystem::path folder;  // the file's
  std::filesystem::path state_dir;
  std::map<std::string, std::string> adapters;  // name → source
  std::vector<std::filesystem::path> adapter_dirs;
  std::string adapter_dirs_setting = "adapter_dirs";  // its key or flag, for messages
  http::Options front;                                // except the address, which each node sets
  std::vector<std::string> ssh_options;
  uint16_t join_port = 0;
  std::optional<AutoscaleConfig> autoscale;
  std::vector<NodeConfig> nodes;  // the head first; never empty
  EtcdOptions etcd;
  std::string store_bucket;
};

// Whether the node takes part in elections, which only a cluster with etcd has.
bool may_lead(const ClusterConfig& config, const NodeConfig& node);

// Refuses a mistake with the file's name, the line and the cause.
ClusterConfig read_config(const std::filesystem::path& file);

// Refuses the mistakes that no single setting shows.
void check_config(const ClusterConfig& config);

// Reads this key alone, so that a mistake elsewhere in the file doesn't put a running cluster out of reach.
// A folder stands for itself.
std::filesystem::path read_state_dir(const std::filesystem::path& file);

std::string read_chat_template(const std::filesystem::path& file);

// A source as the user gave it, with a relative path made absolute from `folder`.
std::string locate_source(const std::string& source, const std::filesystem::path& folder);
// The same for a model, where a name that is no folder may be a hub id.
std::string locate_model(const std::string& model, const std::filesystem::path& folder);

}  // namespace troupe
