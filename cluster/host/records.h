#pragma once

// What the command, the supervisors and the nodes tell each other, through files and over ssh.

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cluster/config/groups.h"
#include "runtime/store/disk.h"

namespace troupe {

inline constexpr std::string_view kVersion = TROUPE_VERSION;

struct HeadSpec {
  std::vector<std::filesystem::path> adapter_dirs;
  std::string adapter_dirs_setting;
  uint16_t join_port = 0;
  std::optional<AutoscaleConfig> autoscale;
  EtcdOptions etcd;
  std::string store_bucket;
  // The file's first node brings its store to an empty etcd, and adds the file's adapters.
  bool first = true;
  Address address;  // with etcd: its own, among NodeSpec::heads
};

// All that a node's process starts from.
struct NodeSpec {
  NodeConfig node;
  SharedConfig shared;
  std::filesystem::path program;
  std::filesystem::path working_folder;  // may be empty
  std::filesystem::path model_folder;    // empty: the node fetches shared.model
  std::vector<GroupSeat> seats;          // of its devices, with tensor parallelism
  std::optional<HeadSpec> head;
  Address head_address;        // without etcd, for a node that is not the head
  std::vector<Address> heads;  // with etcd: the head_port of each node that may lead
  http::Options front;         // if node.http is set

  bool foreground = false;            // under `cluster run`
  std::filesystem::path keys_folder;  // with ca.crt, tls.crt and tls.key; empty: the state folder's keys
};

// A node's answer to the token in its `wanted` file.
struct NodeReport {
  std::string token;
  std::string error;
  bool serving = false;  // a head serves even if one of the file's adapters has an error
};

// How to reach a machine's state folder.
struct HostAccess {
  std::vector<std::string> ssh;  // the program and its arguments, up to the destination; empty: this machine
  std::filesystem::path state_dir;
  std::filesystem::path program;

  bool local() const { return ssh.empty(); }
  bool is(const HostAccess& other) const {
    return state_dir == other.state_dir && local() == other.local() &&
           (local() || ssh.back() == other.ssh.back());
  }
};

struct Member {
  std::string name;
  std::string host;
  HostAccess access;
  bool standby = false;
  bool drained = false;  // since the last `up`
};

// What `cluster up` has started.
struct ClusterRecord {
  std::string identity;  // nodes with different ones can't work together
  double grace_seconds = 0;
  std::filesystem::path model_folder;
  Address join_address;
  std::vector<std::string> urls;      // of the HTTP fronts
  std::vector<Member> members;        // the head first
  std::vector<http::Tenant> tenants;  // those of nodes.yaml, with their keys as hashes
  http::Options front;                // for `cluster batch`, with no tenants
};

// What the head takes up without a restart.
struct HeadPlan {
  std::map<std::string, std::string> adapters;
  std::vector<Member> members;
};

// Of each adapter that came from nodes.yaml: its source, and the state of its files then.
using DeclaredAdapters = std::map<std::string, std::string>;

// For the client library.
struct ClientRecord {
  std::vector<std::string> addresses;
  std::string ca;
  std::string certificate;
  std::string key;
};

enum class HostOperation {
  plan,     // fills in the ports and devices of `specs`, and compares them with what is installed
  install,  // writes `specs` and `files`
  start,    // returns once the nodes in `names` serve
  stop,     // returns once they are gone; with no names, all
  forget,   // stops them and deletes their specs and keys
};

struct HostRequest {
  HostOperation operation = HostOperation::plan;
  std::vector<std::string> names;
  std::vector<NodeSpec> specs;
  std::map<std::string, std::string> files;  // by their paths in the state folder
  double grace_seconds = 0;
  bool show_logs = false;  // of the nodes that start, on stderr
};

struct PlannedNode {
  NodeSpec spec;
  bool listed = true;  // false: it is installed, but the request lacks it
  bool running = false;
  bool changed = false;       // it is installed with a spec that only a restart can replace
  bool leads_unseen = false;  // it could still lead at its old address, where no node would look
};

struct HostReply {
  std::vector<PlannedNode> nodes;
  std::string error;
};

// Between a machine that joins and the head.
struct JoinRequest {
  std::string name;
  std::string version;
};

struct JoinReply {
  std::string error;
  SharedConfig shared;
  Address head_address;
  std::vector<Address> heads;
  bool standby = false;
  std::map<std::string, std::string> files;
};

// As JSON, for each type above that is sent or saved.
template <class Record>
std::string encode_record(const Record& record);
template <class Record>
Record decode_record(std::string_view text, std::string_view what);

template <class Record>
void save_record(const std::filesystem::path& file, const Record& record) {
  write_durably(file, encode_record(record));
}

// Nothing if the file is missing.
std::optional<std::string> read_if_present(const std::filesystem::path& file);

template <class Record>
std::optional<Record> load_record(const std::filesystem::path& file) {
  const auto text = read_if_present(file);
  if (!text) return std::nullopt;
  return decode_record<Record>(*text, file.string());
}

template <class Record>
Record load_or_default(const std::filesystem::path& file) {
  return load_record<Record>(file).value_or(Record{});
}

}  // namespace troupe
