#pragma once

// Holds an engine to what tests/reference/make_trainer_data.py recorded.

#include "tests/peft/harness/comparison.h"

namespace troupe::test {

// Class scores and vectors, asked for in one batch with generation.
void check_pooled_outputs(ComparisonSetup setup);

// The model is llama.
void check_processed_logprobs(ComparisonSetup setup);

}  // namespace troupe::test
