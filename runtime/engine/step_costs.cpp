#include "runtime/engine/step_costs.h"

#include <algorithm>

namespace troupe {

StepCosts step_costs(const Architecture& model, bool on_gpu) {
  const kernels::ModelShape& shape = model.shape;
  // Each row brings experts of its own, which must be read too.
  const double rows_in_bf16 = shape.experts.count > 0 ? 1.5 : on_gpu ? 64 : 5;
  StepCosts costs{.rows_per_read = rows_in_bf16, .replays = shape.recurrent.layers > 0};
  if (shape.experts.count == 0 && std::ranges::any_of(model.modules, &Module::packed))
    costs.rows_per_read /= 2;

  double weights = 0;
  for (const Module& module : model.modules) weights += 1.0 * module.rows * module.columns;
  // A GPU reads the keys and values again for each row. A CPU is bound by the arithmetic of all heads.
  const double heads = on_gpu ? rows_in_bf16 * shape.kv_heads : shape.heads;
  costs.rows_per_key = 2 * heads * shape.head_size * (shape.layers - shape.recurrent.layers) / weights;
  if (on_gpu) costs.rows_of_drain = costs.rows_per_read / 10;
  return costs;
}

}  // namespace troupe
