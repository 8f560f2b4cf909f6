#include "kernels/host_bytes.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace troupe::kernels {
namespace {

constexpr std::align_val_t kHostAlignment{64};

// malloc keeps freed blocks of up to 32 MiB, apart for each thread. A mapping for each block would return
// them too, but a large cache of small packs would pass the system's limit on mappings.
void release_whole_pages(void* memory, size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  if (std::align(page, page, memory, bytes)) madvise(memory, bytes / page * page, MADV_DONTNEED);
}

}  // namespace

std::shared_ptr<std::byte[]> allocate_plain(size_t bytes) {
  return {static_cast<std::byte*>(operator new(bytes, kHostAlignment)), [bytes](std::byte* memory) {
            release_whole_pages(memory, bytes);
            operator delete(memory, kHostAlignment);
          }};
}

}  // namespace troupe::kernels
