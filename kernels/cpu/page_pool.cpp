#include "kernels/cpu/page_pool.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/cpu/mapping.h"

namespace troupe::kernels::cpu {

PagePool::PagePool(size_t page_bytes, int pages, const Seating& seating)
    : page_bytes_(page_bytes),
      memory_(map_memory(page_bytes * pages, seating)),
      copier_([this] { copy_until_stopped(); }) {}

PagePool::~PagePool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  copier_.join();
}

void PagePool::start_copy(std::span<const std::byte> source, std::span<const PageId> pages) {
  if (source.size() > pages.size() * page_bytes_) throw std::runtime_error("a pack is larger than its pages");
  {
    const std::lock_guard lock(mutex_);
    copies_.push_back({source, {pages.begin(), pages.end()}});
  }
  changed_.notify_one();
}

void PagePool::copy_until_stopped() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !copies_.empty(); });
    if (stopping_) return;
    const Copy copy = std::move(copies_.front());
    copies_.pop_front();
    lock.unlock();

    for (size_t done = 0; done < copy.source.size(); done += page_bytes_) {
      std::memcpy(page(copy.pages[done / page_bytes_]), &copy.source[done],
                  std::min(page_bytes_, copy.source.size() - done));
    }
    ++finished_copies_;
  }
}

uint64_t PagePool::checksum(Runs runs) {
  uint64_t sum = 0, words = 0;
  for (const std::span<std::byte> run : runs) {
    sum += tile_checksum(run, words);
    words += run.size() / sizeof(uint64_t);
  }
  return sum;
}

void PagePool::read(Runs runs, std::byte* into) {
  for (const std::span<std::byte> run : runs) into = std::ranges::copy(run, into).out;
}

const std::byte* PackView::read_bytes(size_t offset, size_t bytes, std::vector<std::byte>& spare) const {
  const auto left_in_page = [&](size_t from) { return pool_->page_bytes() - from % pool_->page_bytes(); };
  if (bytes <= left_in_page(offset)) return address(offset);
  if (spare.size() < bytes) spare.resize(bytes);
  for (size_t done = 0; done < bytes;) {
    const size_t piece = std::min(bytes - done, left_in_page(offset + done));
    std::memcpy(&spare[done], address(offset + done), piece);
    done += piece;
  }
  return spare.data();
}

}  // namespace troupe::kernels::cpu
