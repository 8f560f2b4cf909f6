#pragma once

// How an adapter lies in the pool. Every back end reads this one layout.
//
// A pack is a run of 512-byte tiles. A page holds a whole number of them, so none straddles a page: tile t
// is tile t % n of the adapter's page t / n, with n tiles to a page. The pack begins with one SiteChange
// for each site of the model. Each array that these refer to begins on a tile and is padded with zeros.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/bf16.h"

namespace troupe::kernels {

inline constexpr int kPackLayoutVersion = 1;
inline constexpr int kTileBytes = 512;
inline constexpr int kTileRanks = 8;
inline constexpr int kTileWidth = 32;
inline constexpr int kMaxExpertRank = 512;
inline constexpr int kMaxLabels = 4096;

// Where an array begins, in tiles. The directory is at 0, so 0 also means "absent".
using TileIndex = uint32_t;

// What an adapter changes at one site: a linear layer, the head, an embedding or a norm.
//
//   linear, head:  y = gain * (W'x + b + scale * up * down * x) + shift
//   embedding:     y = gain * (W'[token] + scale * up * down[:, token])
//   norm:          gain and shift take the place of the weight and the bias
//
// W' is the base matrix with `rows` put at `row_ids`; only embeddings and the head have such rows. Every id
// from the base's vocabulary size up to the adapter's is among them, and b counts as zero for those.
// An embedding's `down` is as wide, and the head's `up`, gain and shift are as long, as that vocabulary.
struct SiteChange {
  uint32_t rank = 0;  // padded to a multiple of kTileRanks; 0: no low-rank update
  float scale = 0;
  uint32_t inputs = 0;  // of `down` and `up`, before padding
  uint32_t outputs = 0;
  TileIndex down = 0;   // bf16 [rank, inputs] at down_index: PEFT's A
  TileIndex up = 0;     // bf16 [outputs, rank] at up_index: PEFT's B
  TileIndex gain = 0;   // fp32 [outputs]
  TileIndex shift = 0;  // fp32 [outputs]
  uint32_t row_count = 0;
  TileIndex row_ids = 0;  // int32 [row_count], ascending
  TileIndex rows = 0;     // bf16 [row_count, hidden] at down_index
  // At a site of experts, the tiles from one expert's matrix to the next one's; 0: they share one.
  uint32_t down_step = 0;
  uint32_t up_step = 0;
  // At the head of a classifier, which has no other change there and gives no tokens.
  uint32_t labels = 0;
  TileIndex score = 0;   // fp32 [labels, hidden], row-major
  uint32_t padding = 0;  // to 64 bytes, so that no entry straddles a tile
};

// The host's copy of a pack's directory.
struct PackDirectory {
  std::vector<SiteChange> sites;
  int vocab = 0;
};

constexpr size_t tiles_across(size_t width) { return (width + kTileWidth - 1) / kTileWidth; }
constexpr size_t tiles_down(size_t rank) { return (rank + kTileRanks - 1) / kTileRanks; }
// The tiles in a `down` or `up` matrix.
constexpr size_t matrix_tiles(size_t rank, size_t width) { return tiles_down(rank) * tiles_across(width); }

// In both tile shapes a GPU lane's 16 bytes are whole mma operands, and a CPU vector widens with no shuffle.

// A tile is 8 ranks of 32 inputs, row-major. The tiles of the same 8 ranks are consecutive.
constexpr size_t down_index(size_t r, size_t input, size_t inputs) {
  const size_t tile = r / kTileRanks * tiles_across(inputs) + input / kTileWidth;
  return (tile * kTileRanks + r % kTileRanks) * kTileWidth + input % kTileWidth;
}

// A tile is [4 pairs of ranks][32 outputs][2]. The tiles of the same 32 outputs are consecutive.
constexpr size_t up_index(size_t output, size_t r, size_t rank) {
  const size_t tile = output / kTileWidth * tiles_down(rank) + r / kTileRanks;
  return ((tile * (kTileRanks / 2) + r % kTileRanks / 2) * kTileWidth + output % kTileWidth) * 2 + r % 2;
}

}  // namespace troupe::kernels
