#include "kernels/direct_pages.h"

#include <catch2/catch.hpp>
#include <thread>

#include "tests/kernels/subject.h"

namespace troupe::kernels::conformance {

TEST_CASE("pages that a transfer filled are summed and read back as the host has them") {
  for (const Subject& subject : backends_under_test()) {
    INFO(subject.name);
    const auto backend = subject.make({.shape = {8, 64, 64, 2, 2, 64, 64, 1}, .limits = {16, 1, 1}});
    backend->create_pool(5);
    const size_t page = backend->page_bytes();
    const size_t size = 3 * page - kTileBytes;
    const HostBytes source = backend->allocate_host(size);
    for (size_t at = 0; at < size; ++at) source[at] = static_cast<std::byte>(mix_bits(at));
    const std::span<const std::byte> tiles(source.get(), size);
    backend->start_copy(tiles, std::vector<PageId>{3, 4, 1});
    while (backend->finished_copies() == 0) std::this_thread::yield();

    DirectPages& pool = backend->direct_pages();
    std::vector<std::span<std::byte>> runs{{pool.data() + 3 * page, 2 * page},
                                           {pool.data() + page, page - kTileBytes}};
    CHECK(pool.checksum(runs) == tile_checksum(tiles));
    const HostBytes copy = backend->allocate_host(size);
    pool.read(runs, copy.get());
    CHECK(std::memcmp(copy.get(), source.get(), size) == 0);

    std::swap(runs[0], runs[1]);
    CHECK(pool.checksum(runs) != tile_checksum(tiles));
  }
}

}  // namespace troupe::kernels::conformance
