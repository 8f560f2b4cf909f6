#pragma once

#include "runtime/model/architecture.h"
#include "runtime/model/config_fields.h"

namespace troupe {

// Gives the modules their formats, by the checkpoint's settings and tensors or else as `wanted` asks.
void choose_packing(const std::filesystem::path& folder, const ConfigFields& file, Quantisation wanted,
                    Architecture& model);

}  // namespace troupe
