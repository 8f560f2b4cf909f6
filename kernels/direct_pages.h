#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/random.h"

namespace troupe::kernels {

// A checksum is the sum of these over all 8-byte words, so that a device can add them up in any order.
constexpr uint64_t word_checksum(uint64_t word, uint64_t index) {
  return mix_bits(word + index * 0xD1342543DE82EF95);
}

inline uint64_t tile_checksum(std::span<const std::byte> tiles, uint64_t first_word = 0) {
  uint64_t sum = 0;
  for (size_t at = 0; at < tiles.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &tiles[at], sizeof word);
    sum += word_checksum(word, first_word++);
  }
  return sum;
}

// A pool as memory that a transfer fills itself. Any thread may call it, for pages that no step writes.
class DirectPages {
 public:
  // Whole tiles in the pool, at the device's addresses.
  using Runs = std::span<const std::span<std::byte>>;

  virtual ~DirectPages() = default;

  virtual bool on_gpu() const = 0;
  // Page 0. The others follow it.
  virtual std::byte* data() const = 0;
  // Call it on a thread before other libraries use these addresses there.
  virtual void attach_thread() const = 0;
  // tile_checksum of the runs, one after the other.
  virtual uint64_t checksum(Runs runs) = 0;
  // `into` lies in memory from Backend::allocate_host.
  virtual void read(Runs runs, std::byte* into) = 0;
};

}  // namespace troupe::kernels
