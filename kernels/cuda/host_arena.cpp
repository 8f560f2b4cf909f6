#include "kernels/cuda/host_arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>

#include "kernels/cuda/handles.h"

namespace troupe::kernels::cuda {
namespace {

constexpr size_t kBlockAlignment = 512;

size_t machine_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

}  // namespace

// Only addresses are reserved here, so that blocks can span pieces.
HostArena::HostArena(int device)
    : device_(device),
      reserved_bytes_(machine_memory()),
      reservation_(
          mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (reservation_ == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot reserve addresses for pinned memory");
  }
  first_piece_ =
      static_cast<std::byte*>(reservation_) + -reinterpret_cast<uintptr_t>(reservation_) % kPieceBytes;
}

HostArena::~HostArena() {
  if (pinned_bytes_ != 0) cudaSetDevice(device_);
  for (size_t at = 0; at < pinned_bytes_; at += kPieceBytes) cudaHostUnregister(first_piece_ + at);
  munmap(reservation_, reserved_bytes_);
}

HostBytes HostArena::allocate(size_t bytes) {
  const size_t size = std::max<size_t>(1, (bytes + kBlockAlignment - 1) / kBlockAlignment) * kBlockAlignment;
  std::byte* block = take(size);
  if (block == nullptr) {
    const std::lock_guard lock(growth_mutex_);
    while ((block = take(size)) == nullptr) {
      if (bytes > reserved_bytes_ || pinned_bytes_ + 2 * kPieceBytes > reserved_bytes_) {
        throw std::runtime_error("this machine has no room for " + std::to_string(bytes) +
                                 " more bytes of pinned memory");
      }
      pin_piece();
    }
  }
  return {block, [arena = shared_from_this(), size](std::byte* freed) { arena->give_back(freed, size); }};
}

std::byte* HostArena::take(size_t bytes) {
  const std::lock_guard lock(free_mutex_);
  const auto found = std::ranges::find_if(free_, [&](const auto& gap) { return gap.second >= bytes; });
  if (found == free_.end()) return nullptr;
  const auto [block, size] = *found;
  free_.erase(found);
  if (size > bytes) free_.emplace(block + bytes, size - bytes);
  return block;
}

void HostArena::give_back(std::byte* block, size_t bytes) {
  const std::lock_guard lock(free_mutex_);
  if (const auto next = free_.extract(block + bytes)) bytes += next.mapped();
  const auto after = free_.lower_bound(block);
  if (after != free_.begin()) {
    auto& [start, size] = *std::prev(after);
    if (start + size == block) {
      size += bytes;
      return;
    }
  }
  free_.emplace(block, bytes);
}

void HostArena::pin_piece() {
  std::byte* piece = first_piece_ + pinned_bytes_;
  if (mprotect(piece, kPieceBytes, PROT_READ | PROT_WRITE) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot allocate memory to pin");
  }
  // The page faults are most of the cost. Take them here, and not under the driver's lock.
  madvise(piece, kPieceBytes, MADV_HUGEPAGE);
  std::memset(piece, 0, kPieceBytes);
  check(cudaSetDevice(device_), "selecting the GPU");
  check(cudaHostRegister(piece, kPieceBytes, cudaHostRegisterPortable), "pinning memory for adapters");
  pinned_bytes_ += kPieceBytes;
  give_back(piece, kPieceBytes);
}

}  // namespace troupe::kernels::cuda
