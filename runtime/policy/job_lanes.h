#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <optional>
#include <utility>
#include <vector>

namespace troupe {

// Decides which job a free thread gets, where any job of some kinds may take seconds. Each kind waits in a
// lane, and the lanes take turns. Only the quick lane gets every thread at once.
template <class Lane, class Job>
class JobLanes {
 public:
  JobLanes(int threads, Lane quick) : threads_(threads), quick_(std::move(quick)) {}

  size_t waiting_bytes(const Lane& lane) const {
    const auto queue = std::ranges::find(queues_, lane, &Queue::lane);
    return queue == queues_.end() ? 0 : queue->bytes;
  }

  void add(const Lane& lane, Job job, size_t bytes) {
    auto queue = std::ranges::find(queues_, lane, &Queue::lane);
    if (queue == queues_.end()) queue = queues_.insert(queue, {lane});
    queue->jobs.emplace_back(std::move(job), bytes);
    queue->bytes += bytes;
  }

  // The job to begin now, if any. It has a thread until end() is called for its lane.
  std::optional<Job> begin_next() {
    const auto queue = std::ranges::find_if(queues_, [this](const Queue& waiting) {
      return waiting.lane == quick_ || std::ranges::count(running_, waiting.lane) < threads_ - 1;
    });
    if (queue == queues_.end() || std::ssize(running_) == threads_) return std::nullopt;
    running_.push_back(queue->lane);
    std::optional<Job> job = std::move(queue->jobs.front().first);
    queue->bytes -= queue->jobs.front().second;
    queue->jobs.pop_front();
    queues_.splice(queues_.end(), queues_, queue);
    if (queue->jobs.empty()) queues_.erase(queue);
    return job;
  }

  void end(const Lane& lane) { running_.erase(std::ranges::find(running_, lane)); }

 private:
  struct Queue {
    Lane lane;
    std::deque<std::pair<Job, size_t>> jobs;  // each with its bytes
    size_t bytes = 0;
  };

  const int threads_;
  const Lane quick_;
  std::list<Queue> queues_;  // none is empty; the first has the next turn
  std::vector<Lane> running_;
};

}  // namespace troupe
