// In place of NCCL, the sums go through Peers when the stream reaches them.

#include "kernels/cuda/group.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <vector>

#include "kernels/bf16.h"
#include "kernels/cuda/handles.h"

namespace troupe::kernels::cuda {

struct Group::State {
  void sum(std::span<float> values) {
    try {
      if (!aborted) emulator::while_others_run([&] { peers->all_reduce(values); });
    } catch (const std::exception&) {
      aborted = true;
    }
  }

  std::shared_ptr<Peers> peers;
  std::atomic<bool> aborted = false;
};

Group::Group() : state_(std::make_shared<State>()) {}

Group::~Group() { abort(); }

void Group::connect(const std::shared_ptr<Peers>& peers, Shard, int) { state_->peers = peers; }

void Group::all_reduce(void* values, size_t count, cudaDataType_t type, cudaStream_t stream) {
  require_intact();
  const auto sum = [state = state_, values, count, type] {
    if (type == CUDA_R_32F) return state->sum({static_cast<float*>(values), count});
    const std::span halves(static_cast<Bf16*>(values), count);
    std::vector<float> floats(count);
    std::ranges::transform(halves, floats.begin(), to_float);
    state->sum(floats);
    std::ranges::transform(floats, halves.begin(), to_bf16);
  };
  check(emulator::enqueue(stream, sum), "summing over the group");
}

void Group::abort() { state_->aborted = true; }

void Group::require_intact() const {
  if (state_->aborted) throw std::runtime_error("the tensor-parallel group has broken");
}

}  // namespace troupe::kernels::cuda
