#include "cluster/http/status_metrics.h"

#include <fmt/format.h>

#include <chrono>
#include <functional>
#include <map>
#include <set>

namespace troupe::http {
namespace {

constexpr int kBlockTokens = 16;  // in a page of ours, as in a block of vLLM's

using Labels = std::vector<prometheus::ClientMetric::Label>;

Labels with_label(Labels labels, const std::string& name, const std::string& value) {
  labels.push_back({name, value});
  return labels;
}

class Sheet {
 public:
  // Values with the same name and labels add up. A name that ends in _total is a counter.
  void add(const std::string& name, const char* help, const Labels& labels, double value) {
    auto& [known_help, series] = families_[name];
    known_help = help;
    series[labels] += value;
  }

  std::vector<prometheus::MetricFamily> collect() const {
    std::vector<prometheus::MetricFamily> all;
    for (const auto& [name, family] : families_) {
      const auto type =
          name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
      all.push_back({name, family.first, type});
      for (const auto& [labels, value] : family.second) {
        all.back().metric.push_back({.label = labels, .counter = {value}, .gauge = {value}});
      }
    }
    return all;
  }

 private:
  std::map<std::string, std::pair<std::string, std::map<Labels, double>>> families_;
};

void add_node(Sheet& sheet, const client::NodeStatus& node) {
  const Labels labels = {{"node", node.name}};
  sheet.add("troupe_node_ready", "1 if the node serves.", labels, node.state == client::NodeState::ready);
  if (node.state == client::NodeState::down || node.workers.empty()) return;

  const client::CacheStatus& cache = node.cache;
  sheet.add("troupe_host_cache_used_bytes", "Adapters in the node's RAM.", labels, cache.used_bytes);
  sheet.add("troupe_host_cache_budget_bytes", "The limit on adapters in the node's RAM.", labels,
            cache.budget_bytes);
  sheet.add("troupe_adapter_fetched_bytes_total", "Adapter bytes received over UCX.", labels,
            cache.bytes_fetched);
  sheet.add("troupe_adapter_fetch_failures_total", "Fetches that failed.", labels, cache.failed_fetches);
  uint64_t pool_hits = 0;
  for (const client::WorkerStatus& worker : node.workers) pool_hits += worker.adapter_hits;
  for (const auto& [level, hits] : {std::pair{"pool", pool_hits},
                                    {"host", cache.hits},
                                    {"peer", cache.peer_fetches},
                                    {"store", cache.store_fetches}}) {
    sheet.add("troupe_adapter_hits_total", "Where a wanted adapter was found.",
              with_label(labels, "level", level), hits);
  }
}

void add_worker(Sheet& sheet, const Labels& labels, const client::WorkerStatus& worker) {
  sheet.add("troupe_worker_progressing", "0 while a step has run for too long.", labels, worker.progressing);
  sheet.add("troupe_worker_steps_total", "Engine steps.", labels, worker.steps);
  sheet.add("troupe_pool_adapters", "Adapters in the pool.", labels, worker.adapters_resident);
  for (const auto& [state, count] : {std::pair{"running", worker.running}, {"waiting", worker.waiting}}) {
    sheet.add("troupe_worker_requests", "Requests at the worker.", with_label(labels, "state", state), count);
  }
  const client::PoolStatus& pool = worker.pool;
  for (const auto& [use, bytes] : {std::pair{"kv", pool.kv_bytes},
                                   {"cached", pool.cached_bytes},
                                   {"adapters", pool.adapter_bytes},
                                   {"free", pool.free_bytes}}) {
    sheet.add("troupe_pool_bytes", "The worker's pool, by use.", with_label(labels, "use", use), bytes);
  }
}

// There are no adapter slots: each request of a batch may have its own adapter.
int count_batch_places(const client::Status& status) {
  int places = 0;
  for (const client::NodeStatus& node : status.nodes) {
    if (node.state != client::NodeState::ready) continue;
    for (const client::WorkerStatus& worker : node.workers)
      places += worker.shard == 0 ? worker.max_running : 0;
  }
  return places;
}

// The whole cluster as the one server that vLLM's dashboards and gateways expect.
void add_vllm_totals(Sheet& sheet, const std::string& base, const client::Status& status) {
  using Worker = client::WorkerStatus;
  std::vector<const Worker*> workers;
  for (const client::NodeStatus& node : status.nodes) {
    for (const Worker& worker : node.workers) {
      if (worker.shard == 0) workers.push_back(&worker);  // it keeps the books of its whole group
    }
  }
  const auto sum = [&](auto figure) {
    double total = 0;
    for (const Worker* worker : workers) total += static_cast<double>(std::invoke(figure, *worker));
    return total;
  };
  const auto names = [&](std::vector<std::string> Worker::*list) {
    std::set<std::string_view> all;
    for (const Worker* worker : workers) all.insert((worker->*list).begin(), (worker->*list).end());
    // A name with a comma would be read as two other adapters.
    std::erase_if(all, [](std::string_view name) { return name.find(',') != std::string_view::npos; });
    return fmt::format("{}", fmt::join(all, ","));
  };
  const Labels labels = {{"model_name", base}};
  sheet.add("vllm:num_requests_running", "Requests in a batch.", labels, sum(&Worker::running));
  sheet.add("vllm:num_requests_waiting", "Requests that wait at a worker.", labels, sum(&Worker::waiting));
  sheet.add("vllm:num_preemptions_total", "Requests put back in the queue.", labels,
            sum(&Worker::preemptions));
  sheet.add("vllm:prompt_tokens_total", "Prompt tokens.", labels, sum(&Worker::prompt_tokens));
  sheet.add("vllm:generation_tokens_total", "Generated tokens.", labels, sum(&Worker::generated_tokens));
  sheet.add("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", labels,
            sum(&Worker::prompt_tokens));
  sheet.add("vllm:prefix_cache_hits_total", "Prompt tokens found cached.", labels,
            sum(&Worker::cached_prompt_tokens));

  const double used = sum([](const Worker& worker) { return worker.pool.kv_bytes; });
  const double total = sum([](const Worker& worker) { return worker.pool.total_bytes; });
  sheet.add("vllm:kv_cache_usage_perc",
            "The share of the pools that holds running requests' KV, from 0 to 1.", labels,
            total > 0 ? used / total : 0);
  const auto tokens =
      static_cast<int64_t>(sum([](const Worker& worker) { return worker.pool.total_tokens; }));
  sheet.add("vllm:cache_config_info", "Tokens in a page, and how many such pages the pools hold.",
            {{"block_size", std::to_string(kBlockTokens)},
             {"num_gpu_blocks", std::to_string(tokens / kBlockTokens)}},
            1);
  sheet.add("vllm:lora_requests_info", "The adapters in use. The value is the time.",
            {{"max_lora", std::to_string(count_batch_places(status))},
             {"running_lora_adapters", names(&Worker::running_adapters)},
             {"waiting_lora_adapters", names(&Worker::waiting_adapters)}},
            std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count());
}

}  // namespace

std::vector<prometheus::MetricFamily> status_metrics(const std::string& base, const client::Status& status,
                                                     int connections) {
  Sheet sheet;
  sheet.add("troupe_healthy", "1 if a worker makes progress.", {}, status.healthy);
  sheet.add("troupe_http_connections", "Open connections to this front.", {}, connections);
  for (const client::NodeStatus& node : status.nodes) {
    add_node(sheet, node);
    for (size_t i = 0; i < node.workers.size(); ++i) {
      const client::WorkerStatus& worker = node.workers[i];
      add_worker(sheet, {{"node", node.name}, {"worker", std::to_string(i)}, {"device", worker.device}},
                 worker);
    }
  }
  add_vllm_totals(sheet, base, status);
  return sheet.collect();
}

std::vector<prometheus::MetricFamily> adapter_places(const client::Status& status,
                                                     const std::map<std::string, std::string>& busy) {
  if (status.nodes.empty()) return {};
  std::map<std::string, std::string> nearest;
  for (const client::NodeStatus& node : status.nodes) {
    for (const client::HeldAdapter& held : node.cache.adapters) nearest.emplace(held.fingerprint, "ram");
    for (const client::WorkerStatus& worker : node.workers) {
      for (const client::HeldAdapter& held : worker.adapters) nearest[held.fingerprint] = "pool";
    }
  }
  Sheet sheet;
  for (const auto& [name, fingerprint] : busy) {
    const std::string& found = nearest.emplace(fingerprint, "store").first->second;
    for (const char* place : {"pool", "ram", "store"}) {
      sheet.add("troupe_adapter_place", "1 for the nearest place that holds a busy adapter.",
                {{"adapter", name}, {"place", place}}, found == place);
    }
  }
  return sheet.collect();
}

}  // namespace troupe::http
