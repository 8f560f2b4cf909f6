#pragma once

#include <span>

#include "runtime/engine/planning.h"

namespace troupe {

bool is_finite(const kernels::SampleResult& result);

// The results that count. With a draft, they end at the first chosen token that differs from the draft's.
std::span<const kernels::SampleResult> verified_results(const Work& work,
                                                        std::span<const kernels::SampleResult> results);

// Adds such results to their sequence, and takes back the rest of the draft. The update says if that ends it.
RequestUpdate take_results(const Work& work, std::span<const kernels::SampleResult> results);

}  // namespace troupe
