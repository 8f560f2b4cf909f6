#include "kernels/cuda/pool.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "kernels/cuda/host_arena.h"
#include "kernels/cuda/launches.h"

namespace troupe::kernels::cuda {
namespace {

size_t left_in_piece(const std::byte* pinned) {
  return HostArena::kPieceBytes - reinterpret_cast<uintptr_t>(pinned) % HostArena::kPieceBytes;
}

}  // namespace

Pool::Pool(int device, int pages, size_t page_bytes)
    : device_(device),
      page_bytes_(page_bytes),
      memory_(allocate_device(pages * page_bytes)),
      partial_sums_(allocate_pinned(kChecksumThreads * sizeof(uint64_t))) {}

void Pool::start_copy(std::span<const std::byte> source, std::span<const PageId> pages) {
  if (source.size() > pages.size() * page_bytes_) throw std::runtime_error("a pack is larger than its pages");
  for (size_t done = 0; done < source.size();) {
    // One copy goes as far as the pages are consecutive, and stays within one piece of pinned memory.
    const size_t limit = std::min(source.size(), done + left_in_piece(&source[done]));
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

void Pool::attach_thread() const { check(cudaSetDevice(device_), "choosing the GPU"); }

uint64_t Pool::checksum(Runs runs) {
  attach_thread();
  const std::lock_guard lock(checksum_mutex_);
  const std::span sums(reinterpret_cast<uint64_t*>(partial_sums_.get()), kChecksumThreads);
  std::ranges::fill(sums, 0);
  uint64_t first_word = 0;
  for (const std::span<std::byte> run : runs) {
    const size_t count = run.size() / sizeof(uint64_t);
    add_checksums({reinterpret_cast<const uint64_t*>(run.data()), count, first_word, sums.data()},
                  checksum_stream_.get());
    first_word += count;
  }
  synchronize(checksum_stream_.get());
  return std::accumulate(sums.begin(), sums.end(), uint64_t{0});
}

void Pool::read(Runs runs, std::byte* into) {
  attach_thread();
  for (std::span<std::byte> run : runs) {
    while (!run.empty()) {
      const size_t bytes = std::min(run.size(), left_in_piece(into));
      check(cudaMemcpyAsync(into, run.data(), bytes, cudaMemcpyDeviceToHost, read_stream_.get()),
            "reading an adapter back");
      run = run.subspan(bytes);
      into += bytes;
    }
  }
  synchronize(read_stream_.get());
}

}  // namespace troupe::kernels::cuda
