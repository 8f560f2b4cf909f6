#pragma once

#include "tests/peft/harness/comparison.h"

namespace troupe::test {

// Holds requests that rule tokens out to the log-probabilities that they report. The model is qwen3.
void check_masks(const ComparisonSetup& setup);

}  // namespace troupe::test
