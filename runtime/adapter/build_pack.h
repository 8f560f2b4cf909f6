#pragma once

#include "runtime/adapter/content.h"
#include "runtime/adapter/pack.h"
#include "runtime/model/weights.h"

namespace troupe {

// Refuses what check_adapter refuses. Reads base weights only for DoRA, biases and replaced modules, where
// it may take seconds. Several threads may build at once.
Pack build_pack(const AdapterContent& content, const Architecture& architecture, const Weights& weights,
                const HostAllocator& allocate);

}  // namespace troupe
