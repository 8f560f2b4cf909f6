#include <sys/resource.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <sstream>

#include "cluster/doctor/doctor.h"
#include "cluster/doctor/trials.h"
#include "cluster/host/network.h"
#include "cluster/host/planning.h"
#include "cluster/host/ssh.h"
#include "cluster/launch/session.h"
#include "runtime/common/error.h"

namespace troupe::doctor {
namespace {

using namespace std::chrono_literals;

// A port whose number nodes.yaml gives.
struct Port {
  std::string node;
  std::string key;
  Address address;

  std::string label() const { return fmt::format("{} of node {}", key, node); }
};

struct OtherMachine {
  std::vector<std::string> ssh;
  std::vector<Port> ports;
  std::vector<Finding> findings;
};

std::vector<Port> fixed_ports(const NodeConfig& node, uint16_t join_port) {
  std::vector<Port> ports = {{node.name, "http", node.http.value_or(Address{})},
                             {node.name, "grpc", node.grpc.value_or(Address{})},
                             {node.name, "port", {node.host, node.port}},
                             {node.name, "transfer_port", {node.host, node.transfer_port}},
                             {node.name, "head_port", {node.host, node.head_port}},
                             {node.name, "join_port", {node.host, join_port}}};
  std::erase_if(ports, [](const Port& port) { return port.address.port == 0; });
  return ports;
}

void check_ucx_on(const std::string& host, const Report& report) {
  const auto [passed, text] = run_trial("ucx", host);
  report({passed ? Verdict::ok : Verdict::failed, "ucx", host + ": " + text,
          passed ? ""
                 : "Unset any UCX_ variables, and check that an interface that is up has this address. "
                   "UCX_LOG_LEVEL=info tells more."});
}

void check_locked_memory(const Report& report) {
  std::error_code none;
  const bool has_rdma = std::filesystem::directory_iterator("/sys/class/infiniband", none) !=
                        std::filesystem::directory_iterator();
  rlimit limit{};
  if (!has_rdma || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  report({Verdict::warning, "ucx", "RDMA pins memory, and this user may pin only a little",
          "Raise the limit with `ulimit -l unlimited`, or as memlock in /etc/security/limits.conf."});
}

// Returns whether ssh is installed.
bool check_ssh_client(bool needed, const Report& report) {
  const CommandResult found = run_command({"/bin/sh", "-c", "command -v ssh"});
  if (!found.failure.empty()) {
    report({needed ? Verdict::failed : Verdict::warning, "ssh", "there is no ssh on the PATH",
            "Install openssh-client. Only nodes on other machines need it."});
  } else if (!needed) {
    report(
        {Verdict::skipped, "ssh", found.last_line() + " is here, but no nodes.yaml names another machine"});
  }
  return found.failure.empty();
}

// Whether the machine can run the copy of this program that `up` will send.
Finding try_ssh(const std::vector<std::string>& ssh) {
  const auto finding = [&](Verdict verdict, const std::string& text, const std::string& advice = {}) {
    return Finding{verdict, "ssh", ssh.back() + ": " + text, advice};
  };
  std::string processor, tar, library, version;
  try {
    std::istringstream(
        run_remotely(ssh, "echo $(uname -m) $(command -v tar || echo none) $(getconf GNU_LIBC_VERSION)", {},
                     from_now(30s))) >>
        processor >> tar >> library >> version;
  } catch (const Error& error) {
    return finding(Verdict::failed, error.what(),
                   fmt::format("Make `ssh {} true` work with no question or password: accept the host's key, "
                               "and send yours with ssh-copy-id. The file's ssh_options apply too.",
                               ssh.back()));
  }
  utsname ours{};
  uname(&ours);
  if (processor != ours.machine) {
    return finding(Verdict::failed,
                   fmt::format("its processor is {}, and this one is {}", processor, ours.machine),
                   "Build Troupe there, and add the machine with `cluster join`.");
  }
  if (tar == "none") return finding(Verdict::failed, "it has no tar", "Install tar there.");
  const std::string built_with = fmt::format("{}.{}", __GLIBC__, __GLIBC_MINOR__);
  if (strverscmp(version.c_str(), built_with.c_str()) < 0) {
    return finding(Verdict::failed, fmt::format("it lacks glibc {} or later", built_with),
                   "Build Troupe on the cluster's oldest system.");
  }
  return finding(Verdict::ok, fmt::format("logs in, and has {} and glibc {}", processor, version));
}

Finding try_port_afar(const Port& port) {
  try {
    connect_to(port.address, 5s);
  } catch (const Error& error) {
    if (std::string_view(error.what()).ends_with(std::strerror(ECONNREFUSED))) {
      return {Verdict::ok, "ports",
              fmt::format("{}: {} answers, and is free", port.label(), port.address.text())};
    }
    return {Verdict::failed, "ports", port.label() + ": " + error.what(),
            "Check the address, and open the port in the firewalls on the way."};
  }
  return {Verdict::failed, "ports", fmt::format("{}: {} is in use", port.label(), port.address.text()),
          "Change it in the file, or stop the program that `ss -ltnp` shows there."};
}

Finding try_port_here(const Port& port, Verdict if_taken, const std::string& change) {
  try {
    listen_on(port.address);
    return {Verdict::ok, "ports", fmt::format("{}: {} is free", port.label(), port.address.text())};
  } catch (const Error& error) {
    return {if_taken, "ports", port.label() + ": " + error.what(),
            change + ", or stop the program that `ss -ltnp` shows."};
  }
}

// Sorts a file's hosts and ports by machine, and tries each once.
class ClusterCheck {
 public:
  ClusterCheck(const ClusterConfig& config, const Report& report) : config_(config), report_(report) {
    const StateDir state(config.state_dir);
    for (const std::string& name : state.installed_nodes()) {
      const auto spec = load_record<NodeSpec>(state.spec(name));
      if (!spec || !lock_holder(state.lock(name))) continue;
      for (const Port& port : fixed_ports(spec->node, spec->head.value_or(HeadSpec{}).join_port))
        held_here_.insert(port.address.port);
    }
    for (const Member& member : load_or_default<ClusterRecord>(state.record()).members)
      started_.insert(member.name);
  }

  void run() {
    try {
      check_reachable(config_.nodes);
    } catch (const Error& error) {
      report_({Verdict::failed, "hosts", error.what(), "Correct the file."});
    }
    for (const NodeConfig& node : config_.nodes) add(node);
    for (const std::string& host : hosts_here_) check_ucx_on(host, report_);
    check_locked_memory(report_);
    if (check_ssh_client(!others_.empty(), report_)) check_others();
    for (const Port& port : ports_here_) {
      report_(held_here_.contains(port.address.port)
                  ? Finding{Verdict::ok, "ports",
                            port.label() + ": this cluster listens on " + port.address.text()}
                  : try_port_here(port, Verdict::failed, "Change it in the file"));
    }
  }

 private:
  void add(const NodeConfig& node) {
    const bool here = runs_here(node);
    if (here) hosts_here_.insert(node.host);
    if (!here && other_of_host_.emplace(node.host, others_.size()).second)
      others_.push_back({ssh_command(config_.ssh_options, node)});

    for (Port port : fixed_ports(node, &node == config_.nodes.data() ? config_.join_port : 0)) {
      if (is_wildcard(port.address.host) && !here) port.address.host = node.host;
      const std::string host = is_wildcard(port.address.host) ? node.host : port.address.host;
      const auto [first, added] =
          users_.emplace(std::tuple(here ? "" : node.host, host, port.address.port), port);
      if (!added) {
        report_({Verdict::failed, "ports",
                 fmt::format("{} and {} are both {}", first->second.label(), port.label(), port.address.port),
                 "Change one of them in the file."});
      } else if (here) {
        ports_here_.push_back(port);
      } else if (!started_.contains(node.name) && !is_loopback(port.address.host)) {
        others_[other_of_host_[node.host]].ports.push_back(port);
      }
    }
  }

  void check_others() {
    for_all_at_once(others_, [](OtherMachine& machine) {
      machine.findings = {try_ssh(machine.ssh)};
      for (const Port& port : machine.ports) machine.findings.push_back(try_port_afar(port));
    });
    for (const OtherMachine& machine : others_) std::ranges::for_each(machine.findings, report_);
  }

  const ClusterConfig& config_;
  const Report& report_;
  std::set<uint16_t> held_here_;   // by the cluster's running nodes
  std::set<std::string> started_;  // nodes, anywhere
  std::set<std::string> hosts_here_;
  std::vector<Port> ports_here_;
  std::vector<OtherMachine> others_;
  std::map<std::string, size_t> other_of_host_;
  std::map<std::tuple<std::string, std::string, uint16_t>, Port> users_;  // by machine, address and number
};

}  // namespace

void check_connections(const std::optional<ClusterConfig>& config, const Report& report) {
  if (config) return ClusterCheck(*config, report).run();
  check_ucx_on(kDefaultHttp.host, report);
  check_locked_memory(report);
  check_ssh_client(false, report);
  report(
      try_port_here({"head", "http", kDefaultHttp}, Verdict::warning, "Give `http` or --port another value"));
}

}  // namespace troupe::doctor
