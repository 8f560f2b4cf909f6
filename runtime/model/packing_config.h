#pragma once

#include "runtime/model/architecture.h"
#include "runtime/model/config_fields.h"

namespace troupe {

// Marks the modules that are packed, by the file's quantization_config or else as `at_load` asks.
void choose_packing(const ConfigFields& file, kernels::Packing at_load, Architecture& model);

}  // namespace troupe
