#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "kernels/backend.h"

namespace troupe::kernels::cuda {

// Pinned memory for packs. Unpinning waits for the device and pinning holds up every launch, so memory is
// pinned a small piece at a time, and reused, never unpinned, while the arena or any of its blocks lives.
class HostArena : public std::enable_shared_from_this<HostArena> {
 public:
  // Pieces begin at addresses that are multiples of this. One copy must not span two.
  static constexpr size_t kPieceBytes = size_t{16} << 20;

  explicit HostArena(int device);
  ~HostArena();
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;

  // Any thread may call it, and may drop the result.
  HostBytes allocate(size_t bytes);

 private:
  std::byte* take(size_t bytes);
  void give_back(std::byte* block, size_t bytes);
  void pin_piece();

  int device_;
  size_t reserved_bytes_;
  void* reservation_;
  std::byte* first_piece_;

  std::mutex growth_mutex_;  // apart, so that a thread that frees never waits for one that pins
  size_t pinned_bytes_ = 0;
  std::mutex free_mutex_;
  std::map<std::byte*, size_t> free_;
};

}  // namespace troupe::kernels::cuda
