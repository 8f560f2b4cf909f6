#pragma once

#include <functional>
#include <map>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/step_tables.h"

namespace troupe::kernels::cuda {

// One CUDA graph for each shape of step.
class Graphs {
 public:
  // A shape's first step is launched directly, so that kernels load and cuBLASLt makes its choices outside
  // any capture. Its second is recorded, and later ones don't call `launch_all`.
  void run(const StepShape& shape, cudaStream_t stream, const std::function<void()>& launch_all);
  void clear() { graphs_.clear(); }

 private:
  std::map<StepShape, Handle<cudaGraphExec_t, cudaGraphExecDestroy>> graphs_;
};

}  // namespace troupe::kernels::cuda
