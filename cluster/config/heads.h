#pragma once

// The keys of nodes.yaml for several heads, and for a store that lies elsewhere.

#include "cluster/config/config.h"
#include "cluster/config/setting.h"

namespace troupe {

void read_etcd_endpoints(const Setting& list, EtcdOptions& etcd);
void read_etcd_tls(const Setting& entry, const std::filesystem::path& folder, EtcdOptions& etcd);
std::string parse_etcd_prefix(std::string_view text);
std::string parse_store_bucket(std::string_view text);

void check_heads(const ClusterConfig& config);

}  // namespace troupe
