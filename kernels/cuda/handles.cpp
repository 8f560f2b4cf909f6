#include "kernels/cuda/handles.h"

#include <stdexcept>
#include <string>

namespace troupe::kernels::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which cuBLASLt could otherwise take for its own
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

Stream make_stream(Priority priority) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     priority == Priority::high ? highest : lowest),
        "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

void record(const Event& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "recording an event");
}

double seconds_between(const Event& first, const Event& second) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, first.get(), second.get()), "reading a timer");
  return milliseconds / 1e3;
}

void synchronize(cudaStream_t stream) { check(cudaStreamSynchronize(stream), "waiting for the GPU"); }

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "asking about the GPU");
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking about the GPU");
  return value;
}

DeviceArray<std::byte> allocate_device(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), ("allocating " + std::to_string(bytes) + " bytes on the GPU").c_str());
  return DeviceArray<std::byte>(static_cast<std::byte*>(memory));
}

PinnedBytes allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocating pinned memory");
  return PinnedBytes(static_cast<std::byte*>(memory));
}

}  // namespace troupe::kernels::cuda
