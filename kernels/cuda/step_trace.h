#pragma once

#include <array>
#include <fstream>
#include <string>

#include "kernels/cuda/handles.h"
#include "kernels/step.h"

namespace troupe::kernels::cuda {

// Appends a line of JSON for each step: how long the device waited before it, and how long it ran.
class StepTrace {
 public:
  StepTrace(const std::string& path, int device);

  void begin(const StepPlan& plan, cudaStream_t stream);
  void end(cudaStream_t stream);
  // Once the oldest step is over.
  void write_oldest();
  void drop_steps() { launched_ = written_ = 0; }

 private:
  struct Entry {
    Event began = make_event(cudaEventDefault);
    Event ended = make_event(cudaEventDefault);
    size_t tokens = 0;
    size_t slices = 0;
    size_t adapters = 0;
  };

  Entry& entry(uint64_t step) { return entries_[step % entries_.size()]; }

  std::ofstream file_;
  int device_;
  std::array<Entry, 3> entries_;  // two in flight and the one before them
  uint64_t launched_ = 0;
  uint64_t written_ = 0;
};

}  // namespace troupe::kernels::cuda
