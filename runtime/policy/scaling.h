#pragma once

#include <functional>
#include <optional>
#include <string>

#include "runtime/policy/clock.h"

namespace troupe {

struct ScalingOptions {
  int min_workers = 1;
  int max_workers = 1;
  Seconds queue_delay{1};      // a longer wait for a first token is overload
  double pool_pressure = 0.9;  // so is a larger share of the pools held by running requests
  Seconds up_after{3};         // of unbroken overload
  Seconds down_after{60};      // in which one worker fewer would have been enough
  Seconds start_timeout{600};  // after which a worker that was asked for is given up
};

// How the head changes the number of workers. The calls come one at a time, on a thread that may block.
struct Autoscaling {
  ScalingOptions options;
  // Starts one more standby node. False: there is none left.
  std::function<bool()> start_node;
  // Releases the machine of a standby node that has been drained and told to stop.
  std::function<void(const std::string& name)> stop_node;
};

struct ClusterLoad {
  int workers = 0;           // that serve
  Seconds queue_delay{0};    // the mean over workers of their longest present wait
  double pool_pressure = 0;  // the mean share of a pool that running requests hold
  double batch_use = 0;      // the mean share of a full batch that runs
};

enum class ScalingStep { hold, grow, shrink };

// Decides when the cluster gains or loses a worker, one at a time.
class Scaling {
 public:
  explicit Scaling(const ScalingOptions& options) : options_(options) {}

  ScalingStep decide(const ClusterLoad& load, Instant now);
  // The last `grow` could not be carried out.
  void start_failed() { growing_.reset(); }

 private:
  struct Growth {
    Instant since;
    int from_workers = 0;
  };

  ScalingStep wanted(const ClusterLoad& load) const;

  ScalingOptions options_;
  ScalingStep trend_ = ScalingStep::hold;
  Instant trend_since_;
  std::optional<Growth> growing_;
};

}  // namespace troupe
