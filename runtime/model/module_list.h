#pragma once

#include "runtime/model/architecture.h"
#include "runtime/model/layer_kinds.h"

namespace troupe {

// Lists a model's modules, which gives each its site, and its parameters.
void list_modules(const ConfigFields& config, const Family& family, const std::vector<LayerKind>& kinds,
                  Architecture& model);

}  // namespace troupe
