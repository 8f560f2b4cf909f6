#include "kernels/cuda/graphs.h"

namespace troupe::kernels::cuda {
namespace {

using Recording = Handle<cudaGraph_t, cudaGraphDestroy>;

Recording capture(cudaStream_t stream, const std::function<void()>& launch_all) {
  // In the global mode, another thread that pins memory meanwhile would void the capture.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "recording a graph");
  cudaGraph_t graph = nullptr;
  try {
    launch_all();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    const Recording discarded(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "recording a graph");
  return Recording(graph);
}

}  // namespace

void Graphs::run(const StepShape& shape, cudaStream_t stream, const std::function<void()>& launch_all) {
  const auto [entry, is_new] = graphs_.try_emplace(shape);
  if (is_new) return launch_all();
  if (!entry->second) {
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiateWithFlags(&graph, capture(stream, launch_all).get(),
                                        cudaGraphInstantiateFlagUseNodePriority),
          "preparing a graph");
    entry->second.reset(graph);
  }
  check(cudaGraphLaunch(entry->second.get(), stream), "launching a graph");
}

}  // namespace troupe::kernels::cuda
