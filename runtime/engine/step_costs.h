#pragma once

#include "runtime/model/architecture.h"
#include "runtime/policy/draft_lengths.h"

namespace troupe {

// Rough estimates for this model on a CPU or a GPU. They err towards shorter drafts.
StepCosts step_costs(const Architecture& model, bool on_gpu);

}  // namespace troupe
