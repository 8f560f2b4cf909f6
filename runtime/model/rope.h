#pragma once

#include "runtime/model/architecture.h"
#include "runtime/model/config_fields.h"
#include "runtime/model/family.h"

namespace troupe {

struct RopeSetting {
  RopeTable table;
  int context = 0;     // the longest sequence that it is meant for
  int long_after = 0;  // as Architecture::long_rope_after
};

// Reads transformers 4's rope_theta and rope_scaling, or 5's rope_parameters, for one kind of layer.
RopeSetting read_rope(const ConfigFields& config, const Family& family, int head_size, bool window_layer);

}  // namespace troupe
