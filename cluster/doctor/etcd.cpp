#include <algorithm>

#include "cluster/doctor/doctor.h"
#include "cluster/host/planning.h"
#include "runtime/etcd/state.h"

namespace troupe::doctor {
namespace {

Finding try_etcd_member(EtcdOptions options, const std::string& url) {
  options.endpoints = {url};
  try {
    etcd::read_state(*etcd::connect(options));
    return {Verdict::ok, "etcd", url + " answers"};
  } catch (const std::exception& error) {
    return {Verdict::failed, "etcd", error.what(),
            "Check that this member runs and has a quorum, and the keys etcd, etcd_tls and etcd_prefix."};
  }
}

}  // namespace

void check_etcd(const ClusterConfig& config, const Report& report) {
  if (config.etcd.endpoints.empty()) return;
  const auto is_head_here = [&](const NodeConfig& node) { return may_lead(config, node) && runs_here(node); };
  if (std::ranges::none_of(config.nodes, is_head_here))
    return report({Verdict::skipped, "etcd", "only heads talk to it, and none is on this machine"});

  std::vector<Finding> findings;
  findings.reserve(config.etcd.endpoints.size());
  for (const std::string& url : config.etcd.endpoints) findings.push_back(try_etcd_member(config.etcd, url));
  // One member that answers is enough to serve.
  const bool usable = std::ranges::count(findings, Verdict::ok, &Finding::verdict) > 0;
  for (Finding& finding : findings) {
    if (usable && finding.verdict == Verdict::failed) finding.verdict = Verdict::warning;
    report(finding);
  }
}

}  // namespace troupe::doctor
