#include "kernels/cuda/group.h"

#include <stdexcept>

#if __has_include(<nccl.h>)

#include <nccl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/nccl_symbol.h"

namespace troupe::kernels::cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How soon a shard notices a fault of NCCL's or of another shard's.
constexpr auto kWatchInterval = 50ms;
constexpr auto kPollInterval = 50us;

template <class Function>
Function* nccl_function(const char* name) {
  return reinterpret_cast<Function*>(nccl_symbol(name));
}

struct Nccl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TROUPE_NCCL_FUNCTION(name) decltype(::name)* name = nccl_function<decltype(::name)>(#name)
  TROUPE_NCCL_FUNCTION(ncclGetUniqueId);
  TROUPE_NCCL_FUNCTION(ncclCommInitRankConfig);
  TROUPE_NCCL_FUNCTION(ncclCommGetAsyncError);
  TROUPE_NCCL_FUNCTION(ncclCommAbort);
  TROUPE_NCCL_FUNCTION(ncclAllReduce);
  TROUPE_NCCL_FUNCTION(ncclGetErrorString);
  TROUPE_NCCL_FUNCTION(ncclGetLastError);
#undef TROUPE_NCCL_FUNCTION
};

void prepare_environment() {
  // It would override the communicator's setting.
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING"); blocking != nullptr && *blocking == '1')
    throw std::runtime_error("unset NCCL_COMM_BLOCKING: a blocking communicator can't be aborted safely");
  // NCCL refuses two ranks on one GPU of one host.
  if (std::getenv("TROUPE_CUDA_SHARED_GPU") != nullptr)
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), 1);
}

// Returns once `ready` has held on every shard. NCCL says nothing when a shard dies or gives up, but `peers`
// does, so the shards keep telling each other how far they are.
template <class Ready>
void await_everywhere(Peers& peers, Ready ready) {
  for (float unready = 1; unready > 0;) {
    const Clock::time_point next_round = Clock::now() + kWatchInterval;
    bool here = false;
    while (!(here = ready()) && Clock::now() < next_round) std::this_thread::sleep_for(kPollInterval);
    unready = here ? 0 : 1;
    peers.all_reduce({&unready, 1});
  }
}

}  // namespace

// NCCL allows an abort only while no thread is in a call, so the communicator is non-blocking and all calls
// take one lock. A thread of its own aborts it: the steps' thread may be stuck in CUDA behind a collective,
// and the abort itself waits until the graphs are gone.
class Group::Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  ncclUniqueId make_id() {
    ncclUniqueId id{};
    call([&] { return nccl_.ncclGetUniqueId(&id); }, "starting a group");
    return id;
  }

  void start_joining(const ncclUniqueId& id, Shard shard, int device) {
    set_watched(true);
    std::thread(&Communicator::watch, shared_from_this(), device).detach();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call([&] { return nccl_.ncclCommInitRankConfig(&handle_, shard.count, id, shard.index, &config); },
         "joining a group");
  }

  void start_sum(void* values, size_t count, ncclDataType_t type, cudaStream_t stream) {
    call([&] { return nccl_.ncclAllReduce(values, values, count, type, ncclSum, handle_, stream); },
         "summing over the group");
  }

  // Whether the last call has taken effect. Throws if the group has broken.
  bool idle() {
    return call([&] { return state(); }) == ncclSuccess;
  }

  // The first cause stands.
  void set_broken(const std::string& cause) {
    const std::lock_guard lock(mutex_);
    if (!cause_) cause_ = cause;
    changed_.notify_all();
  }

  void require_intact() {
    const std::lock_guard lock(mutex_);
    if (cause_) throw std::runtime_error(*cause_);
  }

  // The wait is bounded because NCCL's abort can itself wait for a dead shard.
  void await_end() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, 10s, [&] { return !watched_; });
  }

 private:
  ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = handle_ != nullptr ? nccl_.ncclCommGetAsyncError(handle_, &state) : state;
    return asked == ncclSuccess ? state : asked;
  }

  void note(ncclResult_t result) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    set_broken(std::string("NCCL failed while ") + doing_ + ": " + nccl_.ncclGetErrorString(result) + ". " +
               nccl_.ncclGetLastError(nullptr));
  }

  template <class Call>
  ncclResult_t call(Call call, const char* doing = nullptr) {
    const std::lock_guard lock(calls_);
    require_intact();
    if (doing != nullptr) doing_ = doing;
    const ncclResult_t result = call();
    note(result);
    require_intact();
    return result;
  }

  void set_watched(bool watched) {
    const std::lock_guard lock(mutex_);
    watched_ = watched;
    changed_.notify_all();
  }

  bool breaks_within(Clock::duration time) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, time, [&] { return cause_.has_value(); });
  }

  void watch(int device) {
    cudaSetDevice(device);
    while (!breaks_within(kWatchInterval)) {
      const std::lock_guard lock(calls_);
      note(state());
    }
    // A call that is under way ends first, and no other begins now that the group has broken.
    std::unique_lock lock(calls_);
    ncclComm_t handle = std::exchange(handle_, nullptr);
    lock.unlock();
    if (handle != nullptr) nccl_.ncclCommAbort(handle);
    set_watched(false);
  }

  const Nccl nccl_{};

  std::mutex calls_;  // held during each call of NCCL, and guards the two below
  ncclComm_t handle_ = nullptr;
  const char* doing_ = "";

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::optional<std::string> cause_;
  bool watched_ = false;
};

Group::Group() : communicator_(std::make_shared<Communicator>()) {}

Group::~Group() {
  abort();
  communicator_->await_end();
}

void Group::connect(std::shared_ptr<Peers> peers, Shard shard, int device,
                    std::chrono::milliseconds patience) try {
  prepare_environment();
  peers_ = std::move(peers);
  ncclUniqueId id = shard.index == 0 ? communicator_->make_id() : ncclUniqueId{};
  if (shard.count > 1) peers_->broadcast(std::as_writable_bytes(std::span(&id, 1)));
  communicator_->start_joining(id, shard, device);
  await_everywhere(*peers_, [&, deadline = Clock::now() + patience] {
    if (Clock::now() < deadline) return communicator_->idle();
    throw std::runtime_error("NCCL failed to connect the shards within " + std::to_string(patience.count()) +
                             " ms; check NCCL_SOCKET_IFNAME");
  });
} catch (const std::exception& error) {
  communicator_->set_broken(error.what());
  throw;
}

// Until the call has taken effect its kernel is not in the stream, and the next would overtake it. That takes
// microseconds, but for the first sum, which connects the shards.
void Group::all_reduce(void* values, size_t count, cudaDataType_t type, cudaStream_t stream) {
  communicator_->start_sum(values, count, type == CUDA_R_32F ? ncclFloat32 : ncclBfloat16, stream);
  for (const Clock::time_point spin_until = Clock::now() + 1ms; !communicator_->idle();) {
    if (Clock::now() < spin_until) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kPollInterval);
    }
  }
}

// A shard that aborts hands on stale data, with which the others' kernels finish as if all were well. So each
// vouches for the step only if it finds itself unbroken after its own kernels have ended.
void Group::await(cudaEvent_t done) {
  await_everywhere(*peers_, [&] {
    const cudaError_t status = cudaEventQuery(done);
    if (status != cudaErrorNotReady) check(status, "running a step");
    return communicator_->idle() && status == cudaSuccess;
  });
}

void Group::abort() { communicator_->set_broken("the tensor-parallel group has broken"); }

void Group::require_intact() const { communicator_->require_intact(); }

}  // namespace troupe::kernels::cuda

#else

namespace troupe::kernels::cuda {

// The constructor refuses, so the rest is never called.
Group::Group() {
  throw std::runtime_error("tensor parallel on GPUs needs a Troupe built where NCCL is installed");
}
Group::~Group() = default;
void Group::connect(std::shared_ptr<Peers>, Shard, int, std::chrono::milliseconds) {}
void Group::all_reduce(void*, size_t, cudaDataType_t, cudaStream_t) {}
void Group::await(cudaEvent_t) {}
void Group::abort() {}
void Group::require_intact() const {}

}  // namespace troupe::kernels::cuda

#endif
