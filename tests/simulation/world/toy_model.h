#pragma once

// A model that costs next to nothing. Each token is a hash of the seed, the adapter's bytes and all tokens
// before it, read from the pool's pages. So a wrong page, version or position gives a wrong token.

#include "actors/node/base_model.h"

namespace troupe::simulation {

struct ToyAdapter {
  std::filesystem::path folder;
  std::string fingerprint;
  uint64_t checksum = 0;  // of its pack's tiles
};

inline constexpr size_t kToyPageBytes = 16 << 10;

// With text and weights.
const BaseModel& toy_model();
// Each number has other weights. Their packs take 1 to 4 pages.
const ToyAdapter& toy_adapter(int number);

// `fingerprint` is a toy_adapter's, or "base".
client::TokenId next_toy_token(const std::string& fingerprint, uint64_t seed,
                               std::span<const client::TokenId> before);

// The packs in one process's RAM.
struct HostMemory {
  size_t bytes = 0;
  int blocks = 0;
};

std::unique_ptr<kernels::Backend> make_toy_backend(const std::shared_ptr<HostMemory>& memory);

}  // namespace troupe::simulation
