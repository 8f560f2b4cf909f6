#pragma once

// The checks of `cluster doctor`. They change nothing, and contact only the hosts of the cluster's file.

#include <functional>
#include <optional>
#include <string>

#include "cluster/config/config.h"

namespace troupe::doctor {

enum class Verdict {
  ok,
  skipped,  // there is nothing here to try
  warning,  // serving works, but not every feature, or not at full speed
  failed,
};

struct Finding {
  Verdict verdict = Verdict::ok;
  std::string check;
  std::string text;
  std::string advice;  // what to do; a warning or a failure always has it
};

using Report = std::function<void(const Finding&)>;

// The driver, the kernels and NCCL. Without a file, every device counts.
void check_devices(const std::optional<ClusterConfig>& config, const Report& report);
// UCX, ssh and the ports.
void check_connections(const std::optional<ClusterConfig>& config, const Report& report);
// Reads the cluster's state from each member of etcd, if the file names any.
void check_etcd(const ClusterConfig& config, const Report& report);

}  // namespace troupe::doctor
