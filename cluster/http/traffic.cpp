#include "cluster/http/traffic.h"

#include <algorithm>
#include <cmath>

namespace troupe::http {
namespace {

struct Tally {
  int64_t requests = 0;
  int64_t refused = 0;
  int64_t failed = 0;
  int64_t abandoned = 0;
  int64_t tokens = 0;
  int64_t finished_tokens = 0;
  int64_t steps = 0;
  std::vector<double> first_token_seconds;
  std::vector<double> seconds;  // of those that were answered
  std::string fingerprint;

  void add(const Traffic::Ended& call) {
    ++requests;
    tokens += call.tokens;
    finished_tokens += call.finished_tokens;
    steps += call.steps;
    if (call.first_token_seconds) first_token_seconds.push_back(*call.first_token_seconds);
    if (!call.fingerprint.empty()) fingerprint = call.fingerprint;
    if (call.status < 400) return seconds.push_back(call.seconds);
    ++(call.status == kClientLeftStatus ? abandoned : call.status < 500 ? refused : failed);
  }
};
using Tallies = std::map<std::string, Tally>;

Json percentiles(std::vector<double> values) {
  if (values.empty()) return nullptr;
  std::ranges::sort(values);
  const auto at = [&](double share) {
    return values[std::lround(std::ceil(share * std::ssize(values))) - 1];
  };
  return {{"p50", at(0.5)}, {"p99", at(0.99)}};
}

Json tally_json(const Tally& tally) {
  return {{"requests", tally.requests},
          {"refused", tally.refused},
          {"failed", tally.failed},
          {"abandoned", tally.abandoned},
          {"generated_tokens", tally.tokens},
          {"tokens_per_step", tally.steps > 0 ? Json(static_cast<double>(tally.finished_tokens) /
                                                     static_cast<double>(tally.steps))
                                              : Json()},
          {"first_token_seconds", percentiles(tally.first_token_seconds)},
          {"seconds", percentiles(tally.seconds)}};
}

std::vector<const Tallies::value_type*> busiest_of(const Tallies& tallies) {
  std::vector<const Tallies::value_type*> order;
  for (const auto& each : tallies) order.push_back(&each);
  std::ranges::stable_sort(order, std::greater(), [](const auto* each) { return each->second.requests; });
  order.resize(std::min(order.size(), Traffic::kMaxRows));
  return order;
}

Json rows_of(const Tallies& tallies) {
  Json rows = Json::array();
  for (const auto* each : busiest_of(tallies)) {
    rows.push_back({{"name", each->first}});
    rows.back().update(tally_json(each->second));
  }
  return rows;
}

}  // namespace

void Traffic::add(Ended call) {
  const std::lock_guard lock(mutex_);
  while (calls_.size() == kMaxCalls || (!calls_.empty() && call.at - calls_.front()->at > kWindow))
    calls_.pop_front();
  calls_.push_back(std::make_shared<const Ended>(std::move(call)));
}

std::deque<std::shared_ptr<const Traffic::Ended>> Traffic::snapshot() const {
  const std::lock_guard lock(mutex_);
  return calls_;
}

Json Traffic::report(const std::optional<std::string>& tenant, Clock::time_point now) const {
  Tally all;
  Tallies tenants;
  Tallies adapters;
  const auto calls = snapshot();
  const Clock::time_point from =
      std::max(now - kWindow, calls.size() == kMaxCalls ? calls.front()->at : began_);
  for (const auto& call : calls) {
    if (call->at < from || (tenant && call->tenant != *tenant)) continue;
    all.add(*call);
    tenants[call->tenant].add(*call);
    if (!call->adapter.empty()) adapters[call->adapter].add(*call);
  }
  return {{"window_seconds", std::chrono::duration<double>(now - from).count()},
          {"all", tally_json(all)},
          {"tenants", rows_of(tenants)},
          {"adapters", rows_of(adapters)}};
}

std::map<std::string, std::string> Traffic::busy_adapters(Clock::time_point now) const {
  if (const std::lock_guard lock(mutex_); now < busy_good_until_) return busy_;
  Tallies adapters;
  for (const auto& call : snapshot()) {
    if (now - call->at <= kWindow && !call->fingerprint.empty() && call->fingerprint != "base")
      adapters[call->adapter].add(*call);
  }
  std::map<std::string, std::string> busy;
  for (const auto* each : busiest_of(adapters)) busy[each->first] = each->second.fingerprint;
  // Anybody may scrape, so this takes at most a hundredth of the time.
  const std::lock_guard lock(mutex_);
  busy_good_until_ = now + 100 * (Clock::now() - now);
  return busy_ = std::move(busy);
}

}  // namespace troupe::http
