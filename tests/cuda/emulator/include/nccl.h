#pragma once

// The part of NCCL that kernels/cuda uses.

#include <cuda_runtime.h>

enum ncclResult_t {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInvalidArgument,
  ncclRemoteError,
  ncclInProgress,
};
enum ncclDataType_t { ncclFloat32, ncclBfloat16 };
enum ncclRedOp_t { ncclSum };

// The process that made it, and that process's descriptor of the ranks' shared memory.
struct ncclUniqueId {
  int process;
  int descriptor;
};
struct ncclConfig_t {
  int blocking;
};
#define NCCL_CONFIG_INITIALIZER \
  { 1 }
using ncclComm_t = struct EmulatedCommunicator*;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state);
ncclResult_t ncclCommAbort(ncclComm_t handle);
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t handle, cudaStream_t stream);
const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t handle);

namespace troupe::emulator {

// Gives this process's communicators the asynchronous error of a network that has failed.
void fail_network();
// Those that were made and not aborted.
int live_communicators();

}  // namespace troupe::emulator
