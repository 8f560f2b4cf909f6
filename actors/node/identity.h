#pragma once

#include <filesystem>

#include "actors/protocol/messages.h"
#include "runtime/model/weights.h"

namespace troupe {

// `weights` is null on a node that has none.
wire::Identity identify(const std::filesystem::path& model_folder, const Architecture& architecture,
                        const Weights* weights);

}  // namespace troupe
