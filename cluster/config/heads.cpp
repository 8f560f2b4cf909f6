#include "cluster/config/heads.h"

#include <algorithm>

#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

std::string without_last_slashes(std::string_view text) {
  return std::string(text.substr(0, text.find_last_not_of('/') + 1));
}

std::string parse_etcd_endpoint(std::string_view text) {
  std::string url = ascii_lower(without_last_slashes(text));
  const size_t scheme = url.starts_with("http://") ? 7 : url.starts_with("https://") ? 8 : 0;
  if (scheme == 0 || url.find_first_of("/,@?# \t", scheme) != std::string::npos)
    refuse("'{}' is not the URL of one member, such as http://127.0.0.1:2379", text);
  return url;
}

}  // namespace

void read_etcd_endpoints(const Setting& list, EtcdOptions& etcd) {
  for (const std::string& text : list.texts())
    etcd.endpoints.push_back(list.located([&] { return parse_etcd_endpoint(text); }));
}

void read_etcd_tls(const Setting& entry, const std::filesystem::path& folder, EtcdOptions& etcd) {
  const auto path_into = [&](std::string& path) {
    return [&](const Setting& value) { path = absolute_from(folder, value.text()); };
  };
  entry.read({{"authority", path_into(etcd.authority)},
              {"certificate", path_into(etcd.certificate)},
              {"key", path_into(etcd.key)}});
  if (etcd.certificate.empty() != etcd.key.empty()) entry.reject("give both certificate and key, or neither");
}

std::string parse_etcd_prefix(std::string_view text) { return without_last_slashes(text) + '/'; }

std::string parse_store_bucket(std::string_view text) {
  const std::string address = without_last_slashes(text);
  if (!ascii_lower(address).starts_with("s3://")) refuse("'{}' is not of the form s3://BUCKET/PREFIX", text);
  return "s3" + address.substr(2);
}

void check_heads(const ClusterConfig& config) {
  const EtcdOptions& etcd = config.etcd;
  for (const NodeConfig& node : config.nodes) {
    const bool first = &node == config.nodes.data();
    if (node.head && node.standby) refuse("node {} may lead, so it can't be on standby", node.name);
    if (node.head && !first && etcd.endpoints.empty())
      refuse("node {} has `head: true`, and several heads need the key 'etcd'", node.name);
    if (node.head_port && !may_lead(config, node))
      refuse("node {} has a head_port, which only a head with the key 'etcd' uses", node.name);
  }
  const auto is_secure = [](const std::string& url) { return url.starts_with("https://"); };
  const bool has_files = !etcd.authority.empty() || !etcd.certificate.empty();
  if (has_files && (etcd.endpoints.empty() || !std::ranges::all_of(etcd.endpoints, is_secure)))
    refuse("with etcd_tls, the key 'etcd' must list https:// URLs");
}

bool may_lead(const ClusterConfig& config, const NodeConfig& node) {
  return !config.etcd.endpoints.empty() && (node.head || node.name == config.nodes[0].name);
}

}  // namespace troupe
