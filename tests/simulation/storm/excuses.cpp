#include "tests/simulation/storm/excuses.h"

namespace troupe::simulation {

size_t Excuses::record(std::set<std::string> hosts, Duration time) {
  faults_.push_back({{world_.now(), world_.now() + time + kAftermath}, std::move(hosts)});
  if (stage_.elects && touches_head(faults_.back())) faults_.back().period.until += kElectionTime;
  return faults_.size() - 1;
}

void Excuses::keep_from_head(const std::string& host, Duration time) {
  for (const auto& [front, client] : stage_.clients) {
    if ((stage_.elects || front != "head") && (host == kEveryFront || host == front))
      cut_off_[front].push_back({world_.now(), world_.now() + time});
  }
}

void Excuses::misses_news(const std::string& host, Duration time) {
  misses_news_until_[host] = std::max(misses_news_until_[host], world_.now() + time);
}

void Excuses::watch(bool disks_fail) {
  note_leaders();
  for (const auto& [front, client] : stage_.clients) {
    Period& touch = in_touch_[front];
    if (!world_.runs(*stage_.cluster.hosts.at(front).process) || was_cut_off(front, world_.now()) ||
        disks_fail || std::ranges::any_of(faults_, [&](const Fault& fault) {
          return touches_head(fault) && fault.period.until > world_.now();
        })) {
      touch.from = world_.now();
    }
    if (world_.now() - touch.from > kAftermath) touch.until = world_.now() - 200ms;
  }
}

// With no leader, or a deposed one, a front that has been away can't learn what it missed.
void Excuses::note_leaders() {
  const auto runs = [&](const std::string& head) {
    return world_.runs(*stage_.cluster.hosts.at(head).process);
  };
  const auto leaders = std::ranges::count_if(stage_.cluster.leaders(), runs);
  stage_.report.had_split_brain |= leaders > 1;
  const auto is_cut = [&](const std::string& head) {
    return stage_.cluster.cables.is_cut(head, SimulatedEtcd::kHost);
  };
  if (!stage_.elects || (leaders == 1 && std::ranges::none_of(stage_.cluster.leaders(), is_cut))) return;
  for (const auto& [host, until] : misses_news_until_) {
    if (in_touch_[host].until < until) keep_from_head(host, kAftermath);
  }
}

void Excuses::explain(const std::string& what, const Failure& failure, const std::string& front,
                      Instant began, bool needs_head, int own_faults) const {
  int others = -own_faults;
  for (const Fault& fault : faults_) {
    if (fault.period.until < began) continue;
    if ((needs_head && touches_head(fault)) || fault.hosts.contains(kDisks) || fault.hosts.contains(front))
      return;
    ++others;
  }
  require(others > 1 - own_faults, "{} failed for no good reason: {}", what, failure.message);
}

Instant Excuses::horizon(const std::string& front, Instant began) {
  note_leaders();
  return was_cut_off(front, began) ? std::min(in_touch_[front].until, began) : began;
}

bool Excuses::touches_head(const Fault& fault) const {
  return std::ranges::any_of(fault.hosts, [&](const std::string& host) {
    return stage_.heads.contains(host) || host == kDisks || host == SimulatedEtcd::kHost;
  });
}

bool Excuses::was_cut_off(const std::string& front, Instant since) {
  return std::ranges::any_of(cut_off_[front], [&](const Period& period) { return period.until >= since; });
}

}  // namespace troupe::simulation
