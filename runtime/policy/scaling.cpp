#include "runtime/policy/scaling.h"

#include <algorithm>

namespace troupe {

ScalingStep Scaling::wanted(const ClusterLoad& load) const {
  const bool overloaded =
      load.queue_delay > options_.queue_delay || load.pool_pressure > options_.pool_pressure;
  if (overloaded && load.workers < options_.max_workers) return ScalingStep::grow;
  if (load.workers > options_.max_workers) return ScalingStep::shrink;
  if (load.workers <= options_.min_workers) return ScalingStep::hold;

  // The gap between the two thresholds keeps a shrink from causing the next growth.
  constexpr double kComfortable = 0.5;
  const double use = std::max(load.pool_pressure / options_.pool_pressure, load.batch_use);
  const bool spare = load.queue_delay <= options_.queue_delay * kComfortable &&
                     use * load.workers <= kComfortable * (load.workers - 1);
  return spare ? ScalingStep::shrink : ScalingStep::hold;
}

ScalingStep Scaling::decide(const ClusterLoad& load, Instant now) {
  if (growing_) {
    const bool arrived = load.workers > growing_->from_workers;
    if (!arrived && now - growing_->since < options_.start_timeout) return ScalingStep::hold;
    growing_.reset();
  }

  const ScalingStep step = load.workers < options_.min_workers ? ScalingStep::grow : wanted(load);
  if (step != trend_) {
    trend_ = step;
    trend_since_ = now;
  }
  const Seconds patience = step == ScalingStep::grow ? options_.up_after : options_.down_after;
  if (step == ScalingStep::hold || now - trend_since_ < patience) return ScalingStep::hold;

  trend_ = ScalingStep::hold;
  if (step == ScalingStep::grow) growing_ = Growth{now, load.workers};
  return step;
}

}  // namespace troupe
