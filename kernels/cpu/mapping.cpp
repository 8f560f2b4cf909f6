#include "kernels/cpu/mapping.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

namespace troupe::kernels::cpu {

std::shared_ptr<std::byte> map_memory(size_t bytes, const Seating& seating) {
  const size_t mapped = round_up(bytes, kHugePage) + kHugePage;
  void* base =
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot reserve " + std::to_string(bytes >> 20) + " MiB of memory");
  }
  auto* aligned = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(base), kHugePage));
  madvise(aligned, bytes, MADV_HUGEPAGE);
  seating.interleave({aligned, bytes});
  return {aligned, [base, mapped](std::byte*) { munmap(base, mapped); }};
}

std::shared_ptr<std::byte> Arena::allocate(size_t bytes) {
  constexpr size_t kLeastMapping = 256 << 20;
  bytes = round_up(bytes, 64);
  if (used_ + bytes > size_) {
    const size_t size = std::max(bytes, kLeastMapping);
    mapping_ = map_memory(size);
    size_ = size;
    used_ = 0;
  }
  std::byte* piece = mapping_.get() + used_;
  used_ += bytes;
  seating_.divide({piece, bytes});
  return {mapping_, piece};
}

}  // namespace troupe::kernels::cpu
