#pragma once

#include "actors/front/lane.h"
#include "actors/front/transcript.h"

namespace troupe {

// One answer, from the worker's choice to the last token. If its worker is lost it resumes on another. It
// lives in a lane, and whatever it throws fails only itself.
class Request : public std::enable_shared_from_this<Request> {
 public:
  Request(Lane& lane, GroupKey group, uint64_t id, int choice, std::shared_ptr<const Prepared> prepared);

  // The `leader`, if any, is the first of the n answers. This one waits for the leader's first token, and
  // then finds the prompt cached on the same worker.
  void start(Request* leader, Course course);
  void steer(Course course);
  void advance(const std::string& worker, const wire::Progress& progress);
  void peer_lost(const LostPeer& lost);
  void end();

 private:
  template <class Work>
  void guarded(Work work);
  void take(const wire::Progress& progress);
  void follow(const wire::WorkerAddress& worker);
  void resume(const LostPeer& lost);
  void retry(const Failure& cause, const std::string& avoid);
  void place(const std::string& avoid, bool ask_head);
  void placed(const std::string& avoid, bool asked_head, Result<wire::WorkerAddress>& worker);
  void submit(const wire::WorkerAddress& worker);
  void withdraw();
  void bill();
  void deliver();
  void fail(const Failure& failure);

  Lane& lane_;
  const GroupKey group_;
  const uint64_t id_;
  const int choice_;
  const std::shared_ptr<const Prepared> prepared_;
  std::optional<Transcript> transcript_;
  std::optional<wire::WorkerAddress> worker_;  // of the present attempt
  Instant submitted_;
  int attempt_ = 0;
  int losses_ = 0;  // of workers
  int billed_cached_ = 0;
  int billed_generated_ = 0;
  int64_t least_pool_tokens_ = 0;
  std::optional<Instant> stuck_since_;
  std::optional<Failure> workers_cause_;  // why the last worker could not serve it
  bool waits_ = true;                     // for its first token
  bool frozen_ = false;
  bool parked_ = false;  // it would have a worker, or look for one, if it were not frozen
  bool aborted_ = false;
  bool over_ = false;
  std::vector<std::shared_ptr<Request>> followers_;
};

}  // namespace troupe
