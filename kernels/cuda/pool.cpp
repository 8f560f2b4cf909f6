#include "kernels/cuda/pool.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/cuda/host_arena.h"

namespace troupe::kernels::cuda {

Pool::Pool(int pages, size_t page_bytes)
    : page_bytes_(page_bytes), memory_(allocate_device(pages * page_bytes)) {}

void Pool::start_copy(std::span<const std::byte> source, std::span<const PageId> pages) {
  if (source.size() > pages.size() * page_bytes_) throw std::runtime_error("a pack is larger than its pages");
  for (size_t done = 0; done < source.size();) {
    // As far as the pages are consecutive, within one piece of pinned memory.
    const size_t in_piece = reinterpret_cast<uintptr_t>(&source[done]) % HostArena::kPieceBytes;
    const size_t limit = std::min(source.size(), done + HostArena::kPieceBytes - in_piece);
    const size_t first = done / page_bytes_;
    size_t next = first + 1;
    while (next * page_bytes_ < limit && pages[next] == pages[next - 1] + 1) ++next;
    const size_t end = std::min(limit, next * page_bytes_);
    check(cudaMemcpyAsync(data() + pages[first] * page_bytes_ + done % page_bytes_, &source[done], end - done,
                          cudaMemcpyHostToDevice, stream()),
          "copying an adapter");
    done = end;
  }
  record(running_.emplace_back(make_event()), stream());
}

uint64_t Pool::finished_copies() {
  while (!running_.empty()) {
    const cudaError_t status = cudaEventQuery(running_.front().get());
    if (status == cudaErrorNotReady) break;
    check(status, "copying an adapter");
    running_.pop_front();
    ++finished_;
  }
  return finished_;
}

}  // namespace troupe::kernels::cuda
