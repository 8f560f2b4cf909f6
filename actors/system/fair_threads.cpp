#include "actors/system/fair_threads.h"

namespace troupe {

// A tenant's lines divide its weight among them.
Share FairThreads::line_of(const Job& job) const {
  Share share = job.errand->share();
  if (const auto lines = lines_.find(share.tenant); lines != lines_.end())
    share.weight /= std::ssize(lines->second);
  share.tenant += '\0' + job.slow_kind;
  return share;
}

std::pair<size_t, size_t> FairThreads::waiting_bytes(const Job& job) const {
  std::pair<size_t, size_t> bytes;
  const auto lines = lines_.find(job.errand->caller.tenant);
  if (lines == lines_.end()) return bytes;
  for (const auto& [kind, line] : lines->second) {
    if (kind == job.slow_kind) bytes.first = line.bytes;
    bytes.second += line.bytes;
  }
  return bytes;
}

void FairThreads::leave_line(const Job& job) {
  auto& lines = lines_.at(job.errand->caller.tenant);
  Line& line = lines.at(job.slow_kind);
  line.bytes -= job.bytes;
  if (--line.jobs == 0) lines.erase(job.slow_kind);
  if (lines.empty()) lines_.erase(job.errand->caller.tenant);
}

void FairThreads::add(Job job, Begin begin) {
  Line& joined = lines_[job.errand->caller.tenant][job.slow_kind];
  ++joined.jobs;
  joined.bytes += job.bytes;
  const Share line = line_of(job);
  const double cost = job.expected.count();
  ++arrivals_;
  waiting_.add(line, {0, arrivals_}, {std::move(job), arrivals_, std::move(begin)}, cost);
  begin_jobs();
}

bool FairThreads::may_begin(const Job& job) const {
  int of_tenant = 0;
  int of_kind = 0;
  for (const auto& [arrival, other] : running_) {
    if (other.errand->caller.tenant != job.errand->caller.tenant) continue;
    ++of_tenant;
    of_kind += !job.slow_kind.empty() && other.slow_kind == job.slow_kind ? 1 : 0;
  }
  return std::ssize(running_) < count_ && of_tenant < std::max(1, count_ - 1) &&
         of_kind < std::max(1, count_ - 2);
}

void FairThreads::begin_jobs() {
  std::vector<Begin> dropped;
  bool any_waits = false;
  for (auto walk = waiting_.walk(); auto* turn = walk.next();) {
    Waiting& waiting = turn->item;
    const Share line = line_of(waiting.job);
    if (waiting.job.errand->dropped) {
      dropped.push_back(std::move(waiting.begin));
      walk.pass_over();
    } else if (may_begin(waiting.job)) {
      waiting_.serve(line, turn->cost);
      begin(waiting);
    } else {
      any_waits = true;
      walk.leave_line();
      continue;
    }
    leave_line(waiting.job);
    waiting_.remove(line, {0, waiting.arrival});
  }
  if (!any_waits) waiting_.forgive();
  // In a later turn, since their callbacks may add jobs.
  for (Begin& tell : dropped) owner_.post([tell = std::move(tell)] { tell(nullptr); });
}

void FairThreads::begin(Waiting& waiting) {
  running_[waiting.arrival] = waiting.job;
  waiting.begin([this, arrival = waiting.arrival, began = owner_.now()] {
    const Job job = std::move(running_.extract(arrival).mapped());
    waiting_.charge(line_of(job), std::max(0.0, (Seconds(owner_.now() - began) - job.expected).count()));
    begin_jobs();
  });
}

}  // namespace troupe
