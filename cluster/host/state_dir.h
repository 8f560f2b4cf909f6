#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace troupe {

// Where a machine keeps a cluster's files. With an empty root, the paths are relative to one.
class StateDir {
 public:
  using Path = std::filesystem::path;

  explicit StateDir(Path root = {}) : root_(std::move(root)) {}

  const Path& root() const { return root_; }

  // Where `cluster up` runs:
  Path record() const { return root_ / "cluster.json"; }
  Path client_record() const { return root_ / "client.json"; }
  Path client_certificate() const { return root_ / "keys/client.pem"; }
  Path client_key() const { return root_ / "keys/client.key"; }
  Path change_lock() const { return root_ / "change.lock"; }
  // Locked by a command in the foreground. If it is there unlocked, that command was killed.
  Path owner_lock() const { return root_ / "owner.lock"; }

  // On the head:
  Path store() const { return root_ / "store"; }
  // Heads may share a machine, so all but the first have a folder of their own. One that later becomes the
  // first keeps that folder.
  Path store_of(const std::string& head, bool first) const {
    const Path own = root_ / "stores" / head;
    return first && !std::filesystem::exists(own) ? store() : own;
  }
  Path head_plan() const { return root_ / "head.json"; }
  Path declared_adapters() const { return root_ / "declared.json"; }
  Path authority_key() const { return root_ / "keys/ca.key"; }
  Path used_tokens() const { return root_ / "keys/used-tokens"; }
  Path rented_nodes() const { return root_ / "rented"; }

  // On every machine:
  Path authority() const { return root_ / "keys/ca.pem"; }
  Path supervisor_lock() const { return root_ / "supervisor.lock"; }
  Path supervisor_log() const { return root_ / "logs/_supervisor.log"; }
  Path log(const std::string& node) const { return root_ / "logs" / (node + ".log"); }
  // Usage that the head has not confirmed, which outlasts the node.
  Path usage(const std::string& node) const { return root_ / "usage" / node; }
  Path folder(const std::string& node) const { return root_ / "nodes" / node; }
  Path spec(const std::string& node) const { return folder(node) / "spec.json"; }
  Path certificate(const std::string& node) const { return folder(node) / "node.pem"; }
  Path key(const std::string& node) const { return folder(node) / "node.key"; }
  // The node runs while this file exists. It holds a token, which the node answers in its report.
  Path wanted(const std::string& node) const { return folder(node) / "wanted"; }
  Path report(const std::string& node) const { return folder(node) / "report.json"; }
  Path lock(const std::string& node) const { return folder(node) / "lock"; }
  // Of a device that has a process of its own:
  Path device_lock(const std::string& node, int slot) const {
    return folder(node) / (std::to_string(slot) + ".lock");
  }
  Path device_failure(const std::string& node, int slot) const {
    return folder(node) / (std::to_string(slot) + ".failure");
  }

  // Those with a spec, by name.
  std::vector<std::string> installed_nodes() const;
  std::vector<std::string> wanted_nodes() const;

 private:
  Path root_;
};

}  // namespace troupe
