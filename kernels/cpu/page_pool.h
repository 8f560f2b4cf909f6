#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "kernels/cpu/sockets.h"
#include "kernels/direct_pages.h"
#include "kernels/step.h"

namespace troupe::kernels::cpu {

// The pool's memory, and the thread that copies packs into it.
class PagePool final : public DirectPages {
 public:
  PagePool(size_t page_bytes, int pages, const Seating& seating);
  ~PagePool() override;

  size_t page_bytes() const { return page_bytes_; }
  std::byte* page(PageId id) const { return memory_.get() + id * page_bytes_; }

  void start_copy(std::span<const std::byte> source, std::span<const PageId> pages);
  uint64_t finished_copies() const { return finished_copies_; }

  bool on_gpu() const override { return false; }
  std::byte* data() const override { return memory_.get(); }
  void attach_thread() const override {}
  uint64_t checksum(Runs runs) override;
  void read(Runs runs, std::byte* into) override;

 private:
  struct Copy {
    std::span<const std::byte> source;
    std::vector<PageId> pages;
  };

  void copy_until_stopped();

  size_t page_bytes_;
  std::shared_ptr<std::byte> memory_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Copy> copies_;
  bool stopping_ = false;
  std::atomic<uint64_t> finished_copies_ = 0;
  std::thread copier_;
};

// A pack as it lies in the pool.
class PackView {
 public:
  PackView(const PagePool& pool, const PageId* pages, const PackDirectory& directory)
      : pool_(&pool), pages_(pages), directory_(&directory) {}

  const SiteChange& site(int index) const { return directory_->sites[index]; }
  int vocab() const { return directory_->vocab; }

  // Elements [first, first + count) of an array, in one piece. The rare range that crosses into another
  // page is gathered in `spare`, so that no inner loop needs to know of pages.
  template <class T>
  const T* read(TileIndex array, size_t first, size_t count, std::vector<std::byte>& spare) const {
    const size_t offset = size_t{array} * kTileBytes + first * sizeof(T);
    return reinterpret_cast<const T*>(read_bytes(offset, count * sizeof(T), spare));
  }

  template <class T>
  T element(TileIndex array, size_t index) const {
    return *reinterpret_cast<const T*>(address(size_t{array} * kTileBytes + index * sizeof(T)));
  }

 private:
  const std::byte* address(size_t offset) const {
    return pool_->page(pages_[offset / pool_->page_bytes()]) + offset % pool_->page_bytes();
  }
  const std::byte* read_bytes(size_t offset, size_t bytes, std::vector<std::byte>& spare) const;

  const PagePool* pool_;
  const PageId* pages_;
  const PackDirectory* directory_;
};

}  // namespace troupe::kernels::cpu
