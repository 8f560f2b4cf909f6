#include <algorithm>
#include <numeric>
#include <set>

#include "bench/load/answer.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe::load {
namespace {

constexpr size_t kMaxErrorKinds = 10;

struct Timing {
  const char* label;
  const char* key;
  Distribution Report::*distribution;
};
constexpr Timing kTimings[] = {
    {"Time to first token", "time_to_first_token_seconds", &Report::time_to_first_token},
    {"Time per token", "time_per_token_seconds", &Report::time_per_token},
    {"Gap between chunks", "gap_between_chunks_seconds", &Report::gap_between_chunks},
    {"Whole request", "latency_seconds", &Report::latency}};

Distribution distribution_of(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  // By nearest rank, so that each figure was really observed.
  const auto percentile = [&](size_t percent) { return samples[(percent * samples.size() + 99) / 100 - 1]; };
  const double sum = std::accumulate(samples.begin(), samples.end(), 0.0);
  return {sum / static_cast<double>(samples.size()), percentile(50), percentile(99), samples.back()};
}

}  // namespace

Report summarize(const std::vector<Answer>& answers, double seconds) {
  Report report{.seconds = seconds};
  std::vector<double> first_tokens, per_token, gaps, latencies;
  std::set<size_t> models;
  for (const Answer& answer : answers) {
    if (!answer.error.empty()) {
      ++report.failed;
      const bool listed = report.errors.size() < kMaxErrorKinds || report.errors.contains(answer.error);
      ++report.errors[listed ? answer.error : "other errors"];
      continue;
    }
    ++report.completed;
    report.cut_short += answer.output_tokens() < answer.request.output_tokens;
    report.input_tokens += answer.input_tokens();
    report.output_tokens += answer.output_tokens();
    models.insert(answer.request.model);

    const std::vector<double>& times = answer.chunk_times;
    first_tokens.push_back(times.front() - answer.started);
    if (answer.output_tokens() > 1)
      per_token.push_back((times.back() - times.front()) / (answer.output_tokens() - 1));
    for (size_t i = 1; i < times.size(); ++i) gaps.push_back(times[i] - times[i - 1]);
    latencies.push_back(answer.ended - answer.started);
  }
  report.models_used = static_cast<int>(models.size());
  report.time_to_first_token = distribution_of(std::move(first_tokens));
  report.time_per_token = distribution_of(std::move(per_token));
  report.gap_between_chunks = distribution_of(std::move(gaps));
  report.latency = distribution_of(std::move(latencies));
  return report;
}

std::string to_table(const Report& report) {
  std::string table = fmt::format("Requests    {} completed and {} failed in {:.2f} s, on {} models\n",
                                  report.completed, report.failed, report.seconds, report.models_used);
  table += fmt::format("Tokens      {} in, {} out\n", report.input_tokens, report.output_tokens);
  table += fmt::format("Throughput  {:.2f} requests/s, {:.1f} output tokens/s\n",
                       report.requests_per_second(), report.output_tokens_per_second());
  if (report.completed > 0) {
    table += fmt::format("\n{:<20}{:>11}{:>11}{:>11}{:>11}\n", "In ms", "p50", "p99", "mean", "max");
    for (const Timing& timing : kTimings) {
      const Distribution& times = report.*timing.distribution;
      table += fmt::format("{:<20}{:11.1f}{:11.1f}{:11.1f}{:11.1f}\n", timing.label, 1e3 * times.p50,
                           1e3 * times.p99, 1e3 * times.mean, 1e3 * times.max);
    }
  }
  if (report.cut_short > 0)
    table += fmt::format("\n{} answers had fewer tokens than asked for\n", report.cut_short);
  for (const auto& [message, count] : report.errors) table += fmt::format("{} failed: {}\n", count, message);
  return table;
}

std::string to_json(const Report& report) {
  Json json = {{"completed", report.completed},
               {"failed", report.failed},
               {"cut_short", report.cut_short},
               {"errors", report.errors},
               {"models_used", report.models_used},
               {"seconds", report.seconds},
               {"input_tokens", report.input_tokens},
               {"output_tokens", report.output_tokens},
               {"requests_per_second", report.requests_per_second()},
               {"output_tokens_per_second", report.output_tokens_per_second()}};
  for (const Timing& timing : kTimings) {
    const Distribution& times = report.*timing.distribution;
    json[timing.key] = {{"p50", times.p50}, {"p99", times.p99}, {"mean", times.mean}, {"max", times.max}};
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace troupe::load
