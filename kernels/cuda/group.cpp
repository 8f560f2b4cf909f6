#include "kernels/cuda/group.h"

#include <stdexcept>

#if __has_include(<nccl.h>)

#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace troupe::kernels::cuda {
namespace {

// Loaded on demand, so that a single GPU needs no NCCL.
class Nccl {
  void* library_ = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = library_ != nullptr ? dlsym(library_, name) : nullptr;
    if (symbol == nullptr)
      throw std::runtime_error(std::string("tensor parallel on GPUs needs NCCL: ") + dlerror());
    return reinterpret_cast<Function*>(symbol);
  }

 public:
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TROUPE_NCCL_FUNCTION(name) decltype(::name)* name = find<decltype(::name)>(#name)
  TROUPE_NCCL_FUNCTION(ncclGetUniqueId);
  TROUPE_NCCL_FUNCTION(ncclCommInitRank);
  TROUPE_NCCL_FUNCTION(ncclCommAbort);
  TROUPE_NCCL_FUNCTION(ncclAllReduce);
  TROUPE_NCCL_FUNCTION(ncclGetErrorString);
  TROUPE_NCCL_FUNCTION(ncclGetLastError);
#undef TROUPE_NCCL_FUNCTION

  void require(ncclResult_t result, const std::string& doing) const {
    if (result == ncclSuccess) return;
    throw std::runtime_error("NCCL failed while " + doing + ": " + ncclGetErrorString(result) + ". " +
                             ncclGetLastError(nullptr));
  }
};

}  // namespace

// A thread of its own makes the communicator and ends it. The first blocks for ever if a shard has died,
// and the second until the graphs are gone; neither may hold up the thread that gives up on the group.
struct Group::State {
  void keep_communicator(const ncclUniqueId& id, Shard shard, int device) {
    cudaSetDevice(device);
    ncclComm_t made = nullptr;
    const ncclResult_t result = nccl.ncclCommInitRank(&made, shard.count, id, shard.index);
    std::unique_lock lock(mutex);
    communicator = result == ncclSuccess ? made : nullptr;
    joined = result;
    changed.notify_all();
    if (result != ncclSuccess) return;
    changed.wait(lock, [&] { return aborted; });
    // A call that stays this long is stuck behind a collective, which only the abort can end.
    changed.wait_for(lock, std::chrono::seconds(2), [&] { return !in_call; });
    lock.unlock();
    nccl.ncclCommAbort(made);
    lock.lock();
    communicator = nullptr;
    changed.notify_all();
  }

  void require_intact() const {
    if (aborted) throw std::runtime_error("the tensor-parallel group has broken");
  }

  Nccl nccl;

  std::mutex mutex;
  std::condition_variable changed;
  ncclComm_t communicator = nullptr;
  std::optional<ncclResult_t> joined;
  bool in_call = false;
  bool aborted = false;
};

Group::Group() : state_(std::make_shared<State>()) {}

// The wait is bounded because NCCL's abort can itself wait for a dead shard.
Group::~Group() {
  abort();
  std::unique_lock lock(state_->mutex);
  state_->changed.wait_for(lock, std::chrono::seconds(10), [&] { return state_->communicator == nullptr; });
}

void Group::connect(const std::shared_ptr<Peers>& peers, Shard shard, int device) {
  State& state = *state_;
  // NCCL refuses two ranks on one GPU of one host.
  if (std::getenv("TROUPE_CUDA_SHARED_GPU") != nullptr)
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), 0);
  ncclUniqueId id{};
  if (shard.index == 0) state.nccl.require(state.nccl.ncclGetUniqueId(&id), "starting a group");
  peers->broadcast(std::as_writable_bytes(std::span(&id, 1)));

  std::unique_lock lock(state.mutex);
  std::thread(&State::keep_communicator, state_, id, shard, device).detach();
  state.changed.wait(lock, [&] { return state.joined || state.aborted; });
  state.require_intact();
  state.nccl.require(*state.joined, "joining as shard " + std::to_string(shard.index));
}

void Group::all_reduce(void* values, size_t count, cudaDataType_t type, cudaStream_t stream) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  state.require_intact();
  state.in_call = true;
  lock.unlock();
  const ncclResult_t result =
      state.nccl.ncclAllReduce(values, values, count, type == CUDA_R_32F ? ncclFloat32 : ncclBfloat16,
                               ncclSum, state.communicator, stream);
  lock.lock();
  state.in_call = false;
  if (state.aborted) state.changed.notify_all();
  state.require_intact();
  state.nccl.require(result, "summing over the group");
}

void Group::abort() {
  const std::lock_guard lock(state_->mutex);
  state_->aborted = true;
  state_->changed.notify_all();
}

void Group::require_intact() const {
  const std::lock_guard lock(state_->mutex);
  state_->require_intact();
}

}  // namespace troupe::kernels::cuda

#else

namespace troupe::kernels::cuda {

// The constructor refuses, so the rest is never called.
Group::Group() {
  throw std::runtime_error("tensor parallel on GPUs needs a Troupe built where NCCL is installed");
}
Group::~Group() = default;
void Group::connect(const std::shared_ptr<Peers>&, Shard, int) {}
void Group::all_reduce(void*, size_t, cudaDataType_t, cudaStream_t) {}
void Group::abort() {}
void Group::require_intact() const {}

}  // namespace troupe::kernels::cuda

#endif
