#pragma once

#include <filesystem>
#include <vector>

#include "cluster/config/serve_flags.h"

namespace troupe {

// What model.json and multi_lora.json say, as flags. `folder` is a Triton model repository with one model,
// or that model's own folder; for anything else the result is empty.
std::vector<GivenFlag> read_triton_repository(const std::filesystem::path& folder);

}  // namespace troupe
