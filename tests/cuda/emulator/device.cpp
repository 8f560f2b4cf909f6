// One small GPU and its memory. Allocations are exact, for the address sanitizer, and begin full of NaN.
// TROUPE_EMULATED_GPUS shows it under several numbers.

#include <cuda_runtime.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr size_t kDeviceBytes = size_t{2} << 30;
constexpr size_t kLargeBytes = size_t{8} << 20;  // left untouched, for speed

class Ranges {
 public:
  void add(const void* start, size_t bytes) {
    const std::lock_guard lock(mutex_);
    sizes_[address_of(start)] = bytes;
  }

  bool remove(const void* start) {
    const std::lock_guard lock(mutex_);
    return sizes_.erase(address_of(start)) == 1;
  }

  // Whether one range holds it all.
  bool hold(const void* start, size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto range = sizes_.upper_bound(address_of(start));
    if (range == sizes_.begin()) return false;
    --range;
    return address_of(start) + bytes <= range->first + range->second;
  }

  size_t total() {
    const std::lock_guard lock(mutex_);
    size_t sum = 0;
    for (const auto& [start, bytes] : sizes_) sum += bytes;
    return sum;
  }

 private:
  static uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

Ranges device_ranges;
Ranges pinned_ranges;

std::atomic<bool> has_faulted = false;
[[maybe_unused]] const auto kEarlierHandler = std::signal(SIGUSR2, [](int) { has_faulted = true; });

int count_of_gpus() {
  const char* count = std::getenv("TROUPE_EMULATED_GPUS");
  return count != nullptr ? std::atoi(count) : 1;
}

// Allocating and freeing are both refused during a capture.
cudaError_t allocate_in(Ranges& ranges, void** memory, size_t bytes) {
  if (troupe::emulator::thread_is_capturing()) return cudaErrorStreamCaptureUnsupported;
  if (ranges.total() + bytes > kDeviceBytes || posix_memalign(memory, 256, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  if (bytes < kLargeBytes) std::memset(*memory, 0xFF, bytes);
  ranges.add(*memory, bytes);
  return cudaSuccess;
}

cudaError_t release_from(Ranges& ranges, void* memory) {
  if (cudaDeviceSynchronize() != cudaSuccess) troupe::emulator::fault("memory was freed during a capture");
  if (!ranges.remove(memory)) troupe::emulator::fault("memory was freed that wasn't allocated");
  return cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kNames[] = {"no error",
                                    "invalid argument",
                                    "invalid configuration",
                                    "out of memory",
                                    "no device",
                                    "not ready",
                                    "not permitted during a capture",
                                    "a captured stream was not joined",
                                    "a dependency crosses the capture's boundary",
                                    "an illegal memory access was encountered"};
  return kNames[error];
}

cudaError_t troupe::emulator::sticky_error() { return has_faulted ? cudaErrorIllegalAddress : cudaSuccess; }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = count_of_gpus();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < count_of_gpus() ? cudaSuccess : cudaErrorInvalidValue;
}

// With one multiprocessor, grids are small enough that blocks take several items each.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 1 : 8;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"lane emulator"};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kDeviceBytes;
  *free = kDeviceBytes - device_ranges.total();
  return troupe::emulator::sticky_error();
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate_in(device_ranges, memory, bytes); }

cudaError_t cudaFree(void* memory) {
  release_from(device_ranges, memory);
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return allocate_in(pinned_ranges, memory, bytes);
}

cudaError_t cudaFreeHost(void* memory) {
  release_from(pinned_ranges, memory);
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  pinned_ranges.add(memory, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) { return release_from(pinned_ranges, memory); }

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (!device_ranges.hold(memory, bytes)) return cudaErrorInvalidValue;
  return troupe::emulator::enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Ranges& targets = kind == cudaMemcpyDeviceToHost ? pinned_ranges : device_ranges;
  if (!targets.hold(to, bytes)) return cudaErrorInvalidValue;
  if (kind == cudaMemcpyHostToDevice && !pinned_ranges.hold(from, 1)) {
    const auto* first = static_cast<const char*>(from);
    return troupe::emulator::enqueue(stream, [to, staged = std::vector(first, first + bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  }
  Ranges& sources = kind == cudaMemcpyHostToDevice ? pinned_ranges : device_ranges;
  if (!sources.hold(from, bytes)) return cudaErrorInvalidValue;
  return troupe::emulator::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}
