// What trainers ask of vLLM's development routes. Each order holds for the caller's tenant, on every front.

#include "cluster/http/route.h"
#include "cluster/http/routes/inputs.h"
#include "runtime/adapter/changes.h"

namespace troupe::http {
namespace {

using client::SteeringAction;

constexpr size_t kMaxAbortedRequests = 4096;
// A reply's id is the request's, with one of these before it.
constexpr std::string_view kReplyIdPrefixes[] = {
    "cmpl-", "chatcmpl-", "generate-tokens-", "resp_", "msg_", "classify-", "embd-"};

// vLLM takes these POSTs' options in the query.
Json query_of(const Call& call) {
  const Parameters query = parse_url(call.exchange().head().target).query;
  return Json::object_t(query.begin(), query.end());
}

void steer(Call& call, const Fields& body, const Fields& query, client::Steering order,
           Json (*describe)(const client::Steered&)) {
  body.refuse_unknown();
  query.refuse_unknown();
  call.cluster().steer(std::move(order),
                       call.then<client::Steered>(
                           [&call, describe](client::Steered& outcome) { call.reply(describe(outcome)); }));
}

void pause_requests(Call& call, Fields& body) {
  const Json given = query_of(call);
  Fields query(given, "", true);
  std::string mode = query.one_of("mode", {"abort", "wait", "keep"}).value_or("abort");
  if (query.flag("wait_for_inflight_requests")) mode = "wait";
  client::Steering order{.action = SteeringAction::pause_and_abort,
                         .forget_prefixes = query.boolean("clear_cache").value_or(true)};
  if (mode == "wait") order.action = SteeringAction::pause_and_wait;
  if (mode == "keep") order.action = SteeringAction::pause_and_keep;
  steer(call, body, query, order, [](const client::Steered&) { return Json{{"status", "paused"}}; });
}

void resume_requests(Call& call, Fields& body) {
  const Json given = query_of(call);
  steer(call, body, Fields(given), {SteeringAction::resume}, [](const client::Steered&) {
    return Json{{"status", "resumed"}};
  });
}

void show_pause(Call& call, Fields& query) {
  steer(call, query, query, {}, [](const client::Steered& outcome) {
    return Json{{"is_paused", outcome.paused}};
  });
}

void abort_requests(Call& call, Fields& body) {
  client::Steering order{SteeringAction::abort,
                         body.texts("request_ids", kMaxAbortedRequests, kMaxRequestIdBytes)};
  for (const std::string& id : std::vector(order.ids)) {
    if (id.empty()) body.refuse("request_ids", "has an empty id");
    for (const std::string_view prefix : kReplyIdPrefixes) {
      if (id.starts_with(prefix) && id != prefix) order.ids.push_back(id.substr(prefix.size()));
    }
  }
  const Json given = query_of(call);
  steer(call, body, Fields(given), std::move(order), [](const client::Steered& outcome) {
    return Json{{"status", "aborted"}, {"aborted", outcome.aborted}};
  });
}

void reset_prefix_cache(Call& call, Fields& body) {
  const Json given = query_of(call);
  Fields query(given, "", true);
  // These two change nothing: a running request keeps its version, and no cache lies outside the pools.
  query.flag("reset_running_requests");
  query.flag("reset_external");
  steer(call, body, query, {.forget_prefixes = true}, [](const client::Steered&) {
    return Json{{"success", true}};
  });
}

Json vllm_config(const Call& call, const client::ModelInfo& base) {
  const bool processed = call.options->logprobs_mode == "processed";
  return {
      {"model_config",
       {{"served_model_name", base.name},
        {"dtype", "torch.bfloat16"},
        {"max_model_len", base.max_context},
        {"max_logprobs", kMaxTopLogprobs},
        {"logprobs_mode", call.options->logprobs_mode + "_logprobs"},
        {"return_sampling_mask", processed}}},
      // There are no slots, so any number of adapters share a batch.
      {"lora_config", {{"max_lora_rank", kMaxAdapterRank}, {"max_loras", std::numeric_limits<int>::max()}}},
      // To a trainer this says that one load reaches every replica.
      {"parallel_config", {{"data_parallel_size", 1}}},
      {"cache_config", {{"enable_prefix_caching", true}}}};
}

void show_server_info(Call& call, Fields& query) {
  const bool as_text = query.one_of("config_format", {"text", "json"}) != "json";
  query.refuse_unknown();
  call.cluster().model_info({}, call.then<client::ModelInfo>([&call, as_text](client::ModelInfo& base) {
    const Json config = vllm_config(call, base);
    call.reply({{"vllm_config", as_text ? Json(dump(config)) : config}});
  }));
}

}  // namespace

std::vector<Route> trainer_routes() {
  return {{"POST", "/pause", Access::steer, pause_requests, openai_error},
          {"POST", "/resume", Access::steer, resume_requests, openai_error},
          {"GET", "/is_paused", Access::read, show_pause, openai_error},
          {"POST", "/abort_requests", Access::steer, abort_requests, openai_error},
          {"POST", "/reset_prefix_cache", Access::steer, reset_prefix_cache, openai_error},
          {"GET", "/server_info", Access::read, show_server_info, openai_error}};
}

}  // namespace troupe::http
