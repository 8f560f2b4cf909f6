#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "kernels/cpu/sockets.h"

namespace troupe::kernels::cpu {

inline constexpr size_t kHugePage = 2 << 20;

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

// Zeroed memory that costs nothing until it is touched, in huge pages where the system has them.
// It is spread over the seating's sockets.
std::shared_ptr<std::byte> map_memory(size_t bytes, const Seating& seating = {});

// Cuts mappings into pieces, so that small matrices lie in huge pages too.
class Arena {
 public:
  explicit Arena(const Seating& seating) : seating_(seating) {}

  // Zeroed, aligned to a cache line, and divided among the threads' sockets.
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  const Seating& seating_;
  std::shared_ptr<std::byte> mapping_;
  size_t size_ = 0;
  size_t used_ = 0;
};

// Working memory that grows to the largest need, aligned to a cache line.
class Scratch {
 public:
  // What it held before may be lost.
  template <class T>
  T* room(size_t count) {
    const size_t lines = divide_up(count * sizeof(T), sizeof(Line));
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::vector<Line> lines_;
};

}  // namespace troupe::kernels::cpu
