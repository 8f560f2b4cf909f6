#pragma once

#include <cstddef>
#include <memory>

namespace troupe::kernels::cpu {

// Zeroed memory that costs nothing until it is touched, in huge pages where the system has them.
std::shared_ptr<std::byte> map_memory(size_t bytes);

// Cuts mappings into pieces, so that small matrices lie in huge pages too.
class Arena {
 public:
  // Zeroed, and aligned to a cache line.
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  std::shared_ptr<std::byte> mapping_;
  size_t size_ = 0;
  size_t used_ = 0;
};

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

}  // namespace troupe::kernels::cpu
