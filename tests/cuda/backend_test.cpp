// What only the CUDA back end needs checked, on a GPU and under the emulator.

#include <catch2/catch.hpp>
#include <cstring>
#include <thread>

#include "kernels/cuda/host_arena.h"
#include "kernels/direct_pages.h"
#include "tests/cuda/graph_tools.h"

namespace troupe::kernels::conformance {

TEST_CASE("One graph serves other adapters and ranks, and gives the bits of direct launches") {
  const PlainModel model({.layers = 1});
  const std::vector<PlainAdapter> adapters{
      {model, {.rank = 1, .every = 3}, 1},
      {model, {.rank = 8, .every = 3}, 2},
      {model, {.rank = 16, .every = 3}, 3},
      {model, {.rank = 2, .every = 3}, 4},
      {model, {.rank = 90, .table_rank = 4, .gains = true, .norms = true}, 5}};
  std::vector<Sequence> sequences(adapters.size());
  for (size_t i = 0; i < adapters.size(); ++i)
    sequences[i] = {random_tokens(6, model.spec.vocab, i), &adapters[i]};

  const Subject subject = backends_under_test().front();
  const std::optional<int> before = graph_launches();
  Rig recording(subject, model, 4 << 20);
  const std::vector<float> replayed = decode_in_turns(recording, sequences);
  // All steps are replayed but the first and the one that moved a buffer.
  if (before) CHECK(graph_launches() == *before + 4);

  const ScopedVariable no_graphs("TROUPE_CUDA_GRAPHS", "0");
  const ScopedVariable one_stream("TROUPE_CUDA_OVERLAP", "0");
  Rig direct(subject, model, 4 << 20);
  CHECK(decode_in_turns(direct, sequences) == replayed);
  if (before) CHECK(graph_launches() == *before + 4);
}

TEST_CASE("Pinned memory is reused, may span pieces and outlives its back end") {
  constexpr size_t kPiece = cuda::HostArena::kPieceBytes;
  auto backend =
      backends_under_test().front().make({.shape = {3, 32, 32, 1, 1, 64, 64, 1}, .limits = {1, 1, 1}});
  std::vector<HostBytes> blocks;
  for (const size_t bytes : {size_t{1000}, kPiece / 2, kPiece / 4})
    blocks.push_back(backend->allocate_host(bytes));
  const std::byte* first = blocks[0].get();
  for (const int index : {0, 2, 1}) blocks[index].reset();
  const HostBytes joined = backend->allocate_host(kPiece + 10 * kTileBytes);
  CHECK(joined.get() == first);

  // CUDA refuses a single copy that spans two pieces, in either direction.
  const std::span across(joined.get() + kPiece - 40 * kTileBytes, 50 * kTileBytes);
  for (size_t at = 0; at < across.size(); ++at) across[at] = static_cast<std::byte>(mix_bits(at));
  const uint64_t sum = tile_checksum(across);
  backend->create_pool(3);
  backend->start_copy(across, std::vector<PageId>{0, 1, 2});
  while (backend->finished_copies() == 0) std::this_thread::yield();
  DirectPages& pool = backend->direct_pages();
  const std::vector<std::span<std::byte>> runs{{pool.data(), across.size()}};
  CHECK(pool.checksum(runs) == sum);
  std::memset(across.data(), 0, across.size());
  pool.read(runs, across.data());
  CHECK(tile_checksum(across) == sum);

  backend.reset();
  std::memset(joined.get(), 1, kPiece + 10 * kTileBytes);
}

}  // namespace troupe::kernels::conformance
