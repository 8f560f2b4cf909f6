#pragma once

// Reads the sizes in a config, and what each layer is made of.

#include <vector>

#include "kernels/model_shape.h"
#include "runtime/model/config_fields.h"
#include "runtime/model/family.h"

namespace troupe {

struct LayerKind {
  bool recurrent = false;
  int window = 0;
  bool rotated = false;
  bool global_heads = false;
  kernels::KvSource kv_source = kernels::KvSource::projections;
  int kv_layer = 0;
  int mlp_width = 0;  // 0: it has none
  bool experts = false;
};

struct LayerKinds {
  kernels::ModelShape shape;  // but for its sites and pages
  std::vector<LayerKind> layers;
};

LayerKinds read_layer_kinds(const ConfigFields& config, const Family& family);

}  // namespace troupe
