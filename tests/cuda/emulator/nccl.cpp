// NCCL over shared memory, so that ranks may be threads or processes. It is as unforgiving as the real one:
// - Joining and summing wait for every rank, for ever, and a rank that dies raises no error.
// - A call takes effect only after its state has been asked for twice.
// - An aborted rank's sums stop waiting, and hand stale data on to the others.
// - A call during another, or after the abort, ends the program.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include "kernels/bf16.h"
#include "kernels/cuda/nccl_symbol.h"

namespace {

constexpr int kMostRanks = 8;
constexpr size_t kRoundValues = 1 << 16;

// A sum goes in rounds. No rank gets two rounds ahead of another, so two buffers each are enough.
struct Exchange {
  struct Rank {
    std::atomic<bool> joined;
    std::atomic<uint64_t> rounds_offered;
    float values[2][kRoundValues];
  };
  Rank ranks[kMostRanks];
};

struct Sum {
  float read(size_t index) const {
    return type == ncclFloat32 ? static_cast<const float*>(from)[index]
                               : troupe::kernels::to_float(static_cast<const Bf16*>(from)[index]);
  }

  void write(size_t index, float value) const {
    if (type == ncclFloat32) {
      static_cast<float*>(to)[index] = value;
    } else {
      static_cast<Bf16*>(to)[index] = troupe::kernels::to_bf16(value);
    }
  }

  using Bf16 = troupe::kernels::Bf16;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
};

}  // namespace

struct EmulatedCommunicator {
  ~EmulatedCommunicator() { munmap(exchange, sizeof *exchange); }

  // cudaEventQuery may give up on a sum while it waits. The sum is then run again, and goes on from there.
  void run(const Sum& sum) {
    for (; values_summed < sum.count; values_summed += kRoundValues, ++round) {
      const size_t count = std::min(kRoundValues, sum.count - values_summed);
      Exchange::Rank& own = ranks[rank];
      if (own.rounds_offered == round) {
        for (size_t i = 0; i < count && !aborted; ++i) own.values[round % 2][i] = sum.read(values_summed + i);
        ++own.rounds_offered;
      }
      const auto has_offered = [&](const Exchange::Rank& other) { return other.rounds_offered > round; };
      troupe::emulator::stall_until(
          [&] { return aborted || (error == ncclSuccess && std::ranges::all_of(ranks, has_offered)); });
      for (size_t i = 0; i < count && !aborted; ++i) {
        float total = 0;
        for (const Exchange::Rank& other : ranks) total += other.values[round % 2][i];
        sum.write(values_summed + i, total);
      }
    }
    values_summed = 0;
  }

  Exchange* exchange = nullptr;
  std::span<Exchange::Rank> ranks;
  int rank = 0;
  std::atomic<bool> in_call = false;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::function<ncclResult_t()> unfinished_call;
  bool asked = false;
  uint64_t round = 0;
  size_t values_summed = 0;  // of the running sum
};

namespace {

std::mutex communicators_mutex;
std::map<ncclComm_t, std::shared_ptr<EmulatedCommunicator>> communicators;

// A thread's stay in NCCL.
class Call {
 public:
  explicit Call(ncclComm_t handle) {
    std::unique_lock lock(communicators_mutex);
    const auto found = communicators.find(handle);
    if (found == communicators.end()) troupe::emulator::fault("a communicator was used after its abort");
    communicator = found->second;
    if (communicator->in_call.exchange(true)) troupe::emulator::fault("two threads used one communicator");
    lock.unlock();
    std::this_thread::yield();  // gives a race its chance
  }
  ~Call() { communicator->in_call = false; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  std::shared_ptr<EmulatedCommunicator> communicator;
};

}  // namespace

// The descriptor stays open, as the real one's listener does if a rank never comes.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {getpid(), memfd_create("nccl", MFD_CLOEXEC)};
  return ftruncate(id->descriptor, sizeof(Exchange)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) troupe::emulator::fault("a blocking communicator can't be aborted safely");
  if (ranks > kMostRanks || rank >= ranks) return ncclInvalidArgument;
  const std::string path = "/proc/" + std::to_string(id.process) + "/fd/" + std::to_string(id.descriptor);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* memory = mmap(nullptr, sizeof(Exchange), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (memory == MAP_FAILED) return ncclSystemError;

  const auto communicator = std::make_shared<EmulatedCommunicator>();
  communicator->exchange = static_cast<Exchange*>(memory);
  communicator->ranks = std::span(communicator->exchange->ranks).first(ranks);
  communicator->rank = rank;
  communicator->ranks[rank].joined = true;
  communicator->unfinished_call = [all = communicator->ranks] {
    const auto has_joined = [](const Exchange::Rank& other) { return other.joined.load(); };
    return std::ranges::all_of(all, has_joined) ? ncclSuccess : ncclInProgress;
  };
  const std::lock_guard lock(communicators_mutex);
  communicators[*made = communicator.get()] = communicator;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Call call(handle);
  *state = handle->error;
  if (*state != ncclSuccess || !handle->unfinished_call) return ncclSuccess;
  *state = std::exchange(handle->asked, true) ? handle->unfinished_call() : ncclInProgress;
  if (*state == ncclInProgress) return ncclSuccess;
  handle->error = *state;
  handle->unfinished_call = nullptr;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Call call(handle);
  handle->aborted = true;
  handle->unfinished_call = nullptr;
  const std::lock_guard lock(communicators_mutex);
  communicators.erase(handle);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t handle, cudaStream_t stream) {
  const Call call(handle);
  if (handle->unfinished_call) return ncclInvalidArgument;
  handle->asked = false;
  handle->unfinished_call = [communicator = call.communicator, sum = Sum{from, to, count, type}, stream] {
    const cudaError_t status = troupe::emulator::enqueue(stream, [=] { communicator->run(sum); });
    return status == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
  };
  return ncclInProgress;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kNames[] = {"no error",         "CUDA error",   "system error",
                                    "invalid argument", "remote error", "in progress"};
  return kNames[result];
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

void troupe::emulator::fail_network() {
  const std::lock_guard lock(communicators_mutex);
  for (const auto& [handle, communicator] : communicators) communicator->error = ncclRemoteError;
}

int troupe::emulator::live_communicators() {
  const std::lock_guard lock(communicators_mutex);
  return static_cast<int>(communicators.size());
}

void* troupe::kernels::cuda::nccl_symbol(const char* name) {
  const std::map<std::string, void*> symbols = {
      {"ncclGetUniqueId", reinterpret_cast<void*>(ncclGetUniqueId)},
      {"ncclCommInitRankConfig", reinterpret_cast<void*>(ncclCommInitRankConfig)},
      {"ncclCommGetAsyncError", reinterpret_cast<void*>(ncclCommGetAsyncError)},
      {"ncclCommAbort", reinterpret_cast<void*>(ncclCommAbort)},
      {"ncclAllReduce", reinterpret_cast<void*>(ncclAllReduce)},
      {"ncclGetErrorString", reinterpret_cast<void*>(ncclGetErrorString)},
      {"ncclGetLastError", reinterpret_cast<void*>(ncclGetLastError)}};
  return symbols.at(name);
}
