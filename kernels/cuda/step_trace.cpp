#include "kernels/cuda/step_trace.h"

#include <stdexcept>

namespace troupe::kernels::cuda {

StepTrace::StepTrace(const std::string& path, int device) : file_(path, std::ios::app), device_(device) {
  if (!file_) throw std::runtime_error("cannot write TROUPE_CUDA_TRACE's file " + path);
}

void StepTrace::begin(const StepPlan& plan, cudaStream_t stream) {
  Entry& step = entry(launched_);
  step.tokens = plan.tokens.size();
  step.slices = plan.slices.size();
  step.adapters = plan.segments.size();
  record(step.began, stream);
}

void StepTrace::end(cudaStream_t stream) { record(entry(launched_++).ended, stream); }

void StepTrace::write_oldest() {
  const Entry& step = entry(written_);
  const double idle = written_ == 0 ? 0 : seconds_between(entry(written_ - 1).ended, step.began);
  ++written_;
  file_ << R"({"device":)" << device_ << R"(,"tokens":)" << step.tokens << R"(,"requests":)" << step.slices
        << R"(,"adapters":)" << step.adapters << R"(,"idle_seconds":)" << idle << R"(,"busy_seconds":)"
        << seconds_between(step.began, step.ended) << "}" << std::endl;
}

}  // namespace troupe::kernels::cuda
