#include "cluster/host/records.h"

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    if (value) out = *value;
  }
  static void from_json(const json& in, std::optional<T>& value) {
    if (!in.is_null()) value = in.get<T>();
  }
};

template <>
struct nlohmann::adl_serializer<std::chrono::seconds> {
  static void to_json(json& out, std::chrono::seconds value) { out = value.count(); }
  static void from_json(const json& in, std::chrono::seconds& value) {
    value = std::chrono::seconds(in.get<int64_t>());
  }
};

// A missing field keeps its default, so that a later release can read what this one saved.
#define TROUPE_FIELDS NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT

namespace troupe::client {
TROUPE_FIELDS(Tenant, name, key, adapters, requests_per_minute, weight, admin, sources, tokens_per_minute,
              key_hash)
}  // namespace troupe::client

namespace troupe::http {
TROUPE_FIELDS(Limits, body_bytes, upload_bytes, connections, client_timeout)
TROUPE_FIELDS(Options, tenants, certificate, private_key, allowed_origins, limits, generation_config,
              reasoning, logprobs_mode, other_names, root_path, chat_template_kwargs, seed)

}  // namespace troupe::http

namespace troupe {

NLOHMANN_JSON_SERIALIZE_ENUM(HostOperation, {{HostOperation::plan, "plan"},
                                             {HostOperation::install, "install"},
                                             {HostOperation::start, "start"},
                                             {HostOperation::stop, "stop"},
                                             {HostOperation::forget, "forget"}})
TROUPE_FIELDS(Address, host, port)
TROUPE_FIELDS(NodeConfig, name, host, devices, pool_bytes, memory_fraction, host_cache_bytes, threads, port,
              transfer_port, http, grpc, grpc_if_free, standby, head, head_port)
TROUPE_FIELDS(SharedConfig, model, name, max_context, step_tokens, max_running, tensor_parallel, quantization,
              prefix_cache, random_weights, grace_seconds, peer_timeout_seconds, step_timeout_seconds,
              json_logs, log_level, kv_cache, speculation, chat_template)
TROUPE_FIELDS(AutoscaleConfig, min_workers, max_workers, queue_delay_seconds, pool_pressure,
              start_timeout_seconds, up_after_seconds, down_after_seconds, start, stop)
TROUPE_FIELDS(GroupSeat, index, group, spans_nodes)
TROUPE_FIELDS(EtcdOptions, endpoints, prefix, authority, certificate, key)
TROUPE_FIELDS(HeadSpec, adapter_dirs, adapter_dirs_setting, join_port, autoscale, etcd, store_bucket, first,
              address)
TROUPE_FIELDS(NodeSpec, node, shared, program, working_folder, model_folder, seats, head, head_address, heads,
              front, foreground, keys_folder)
TROUPE_FIELDS(NodeReport, token, error, serving)
TROUPE_FIELDS(HostAccess, ssh, state_dir, program)
TROUPE_FIELDS(Member, name, host, access, standby, drained)
TROUPE_FIELDS(ClusterRecord, identity, grace_seconds, model_folder, join_address, urls, members, tenants,
              front)
TROUPE_FIELDS(HeadPlan, adapters, members)
TROUPE_FIELDS(ClientRecord, addresses, ca, certificate, key)
TROUPE_FIELDS(HostRequest, operation, names, specs, files, grace_seconds, show_logs)
TROUPE_FIELDS(PlannedNode, spec, listed, running, changed, leads_unseen)
TROUPE_FIELDS(HostReply, nodes, error)
TROUPE_FIELDS(JoinRequest, name, version)
TROUPE_FIELDS(JoinReply, error, shared, head_address, heads, standby, files)

template <class Record>
std::string encode_record(const Record& record) {
  return SortedJson(record).dump(-1, ' ', false, SortedJson::error_handler_t::replace) + "\n";
}

template <class Record>
Record decode_record(std::string_view text, std::string_view what) {
  try {
    return parse_sorted_json(text, what).get<Record>();
  } catch (const SortedJson::exception& error) {
    refuse("{} is damaged: {}", what, error.what());
  }
}

#define TROUPE_RECORD(Record)                        \
  template std::string encode_record(const Record&); \
  template Record decode_record(std::string_view, std::string_view);

TROUPE_RECORD(NodeSpec)
TROUPE_RECORD(NodeReport)
TROUPE_RECORD(ClusterRecord)
TROUPE_RECORD(HeadPlan)
TROUPE_RECORD(DeclaredAdapters)
TROUPE_RECORD(ClientRecord)
TROUPE_RECORD(HostRequest)
TROUPE_RECORD(HostReply)
TROUPE_RECORD(JoinRequest)
TROUPE_RECORD(JoinReply)

std::optional<std::string> read_if_present(const std::filesystem::path& file) {
  try {
    return read_file(file, 4 * kMaxConfigBytes);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::not_found) return std::nullopt;
    throw;
  }
}

}  // namespace troupe
