#include "cluster/http/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <set>

#include "cluster/http/finish_names.h"
#include "cluster/http/status_metrics.h"

namespace troupe::http {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;

struct Metrics::State {
  explicit State(std::string base) : base(std::move(base)) {}

  Family<Counter>& counters(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  Family<Histogram>& histograms(const std::string& name, const std::string& help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }
  Histogram& timer(const std::string& name, const std::string& help) {
    return histograms(name, help).Add({{"model_name", base}}, fine_buckets);
  }
  Counter& finished(const std::string& reason) {
    return answers.Add({{"model_name", base}, {"finished_reason", reason}});
  }
  std::string label_of(const std::string& adapter) {
    const std::lock_guard lock(mutex);
    if (labelled.size() < kMaxAdapterLabels) labelled.insert(adapter);
    return labelled.contains(adapter) ? adapter : "(other)";
  }

  const std::string base;
  const Histogram::BucketBoundaries fine_buckets = {0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06,
                                                    0.1,   0.15,   0.25,  0.5,  1,    2.5,  5,
                                                    10,    20,     40,    80,   160,  640};
  const Histogram::BucketBoundaries coarse_buckets = {0.025, 0.1, 0.25, 1, 2.5, 10, 60};
  prometheus::Registry registry;
  std::mutex mutex;
  std::set<std::string> labelled;

  // Where vLLM has the same figure it keeps vLLM's name, for the sake of existing dashboards.
  Histogram& first_token =
      timer("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.");
  Histogram& between_tokens = timer("vllm:inter_token_latency_seconds", "From one token to the next.");
  Histogram& per_token =
      timer("vllm:time_per_output_token_seconds", "The older name of inter_token_latency_seconds.");
  Histogram& latency =
      timer("vllm:e2e_request_latency_seconds", "From a request's arrival to its last token.");
  Family<Counter>& answers = counters("vllm:request_success_total", "Answers, by why they ended.");
  Family<Counter>& replies =
      counters("troupe_http_requests_total", "HTTP requests; status 499 if the client left.");
  Family<Counter>& adapter_answers =
      counters("troupe_adapter_requests_total", "Finished answers, by adapter.");
  Family<Counter>& adapter_tokens =
      counters("troupe_adapter_tokens_total", "Tokens of ended answers, by adapter.");
  Family<Counter>& adapter_steps =
      counters("troupe_adapter_steps_total", "Steps that finished answers took, by adapter.");
  Family<Counter>& adapter_step_tokens =
      counters("troupe_adapter_step_tokens_total", "Tokens that those steps gave, by adapter.");
  Family<Counter>& tenant_tokens =
      counters("troupe_tenant_tokens_total", "Tokens of ended answers, by tenant.");
  Family<Histogram>& adapter_first_token =
      histograms("troupe_adapter_time_to_first_token_seconds", "Time to the first token, by adapter.");
};

Metrics::Metrics(const std::string& base) : state_(std::make_unique<State>(base)) {
  // A counter that first appears at 1 loses that event to rate().
  for (const char* reason : {"stop", "length", "abort"}) state_->finished(reason);
}

Metrics::~Metrics() = default;

void Metrics::count_reply(const std::string& route, int status, const std::string& tenant) {
  state_->replies.Add({{"route", route}, {"status", std::to_string(status)}, {"tenant", tenant}}).Increment();
}

void Metrics::time_first_token(const std::string& adapter, double seconds) {
  state_->first_token.Observe(seconds);
  state_->adapter_first_token.Add({{"adapter", state_->label_of(adapter)}}, state_->coarse_buckets)
      .Observe(seconds);
}

void Metrics::time_tokens(double seconds, size_t tokens) {
  for (size_t i = 0; i < tokens; ++i) {
    state_->between_tokens.Observe(seconds / tokens);
    state_->per_token.Observe(seconds / tokens);
  }
}

void Metrics::count_answer(const std::string& adapter, const client::Finish& finish, double seconds) {
  state_->latency.Observe(seconds);
  state_->finished(reason_of(finish)).Increment();
  const prometheus::Labels labels = {{"adapter", state_->label_of(adapter)}};
  state_->adapter_answers.Add(labels).Increment();
  state_->adapter_steps.Add(labels).Increment(finish.steps);
  state_->adapter_step_tokens.Add(labels).Increment(finish.generated_tokens);
}

void Metrics::count_tokens(const std::string& adapter, const std::string& tenant, int prompt, int generated) {
  const std::string label = state_->label_of(adapter);
  for (const auto& [kind, count] : {std::pair{"prompt", prompt}, {"generated", generated}}) {
    state_->adapter_tokens.Add({{"adapter", label}, {"kind", kind}}).Increment(count);
    state_->tenant_tokens.Add({{"tenant", tenant}, {"kind", kind}}).Increment(count);
  }
}

void Metrics::count_abort(int answers) { state_->finished("abort").Increment(answers); }

std::string Metrics::render(const client::Status& status, int connections,
                            const std::map<std::string, std::string>& busy) const {
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(status_metrics(state_->base, status, connections)) +
         serializer.Serialize(adapter_places(status, busy)) +
         serializer.Serialize(state_->registry.Collect());
}

}  // namespace troupe::http
