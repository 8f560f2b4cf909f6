#pragma once

#include "runtime/model/architecture.h"
#include "runtime/policy/draft_lengths.h"

namespace troupe {

// Rough figures on the safe side, for what a device's bandwidth and arithmetic make of the model.
StepCosts step_costs(const Architecture& model, bool on_gpu);

}  // namespace troupe
