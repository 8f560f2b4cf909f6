#pragma once

// Owners of the CUDA runtime's objects. Each belongs to the device that is current when it is made.

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace troupe::kernels::cuda {

// Throws std::runtime_error: "CUDA failed while `doing`: ...".
void check(cudaError_t status, const char* doing);

template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* object) const {
    kDestroy(object);
  }
};

template <class Pointer, auto kDestroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<kDestroy>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
// Freeing either kind of memory waits for the device.
template <class T>
using DeviceArray = Handle<T*, cudaFree>;
using PinnedBytes = Handle<std::byte*, cudaFreeHost>;

enum class Priority { normal, high };

// It doesn't wait for the default stream, which nothing here uses.
Stream make_stream(Priority priority = Priority::normal);
Event make_event(unsigned flags = cudaEventDisableTiming);
void record(const Event& event, cudaStream_t stream);
double seconds_between(const Event& first, const Event& second);
void synchronize(cudaStream_t stream);

int device_attribute(cudaDeviceAttr attribute);

DeviceArray<std::byte> allocate_device(size_t bytes);
// Kernels may use the same address.
PinnedBytes allocate_pinned(size_t bytes);

// The zeros are there for whatever follows on `stream`.
template <class T>
DeviceArray<T> allocate_zeros(size_t count, cudaStream_t stream) {
  DeviceArray<T> array(reinterpret_cast<T*>(allocate_device(count * sizeof(T)).release()));
  check(cudaMemsetAsync(array.get(), 0, count * sizeof(T), stream), "clearing memory");
  return array;
}

}  // namespace troupe::kernels::cuda
