#pragma once

#include <cstdint>

namespace troupe::kernels {

// SplitMix64's output function.
constexpr uint64_t mix_bits(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr uint64_t sampling_key(uint64_t seed, int position) { return mix_bits(mix_bits(seed) + position); }

// A uniform number u in (0, 1). Sampling picks the kept token with the largest
// logit / temperature - log(-log(u)). Unlike a walk along the cumulative distribution, that choice
// rarely changes with the rounding of the logits, so a request resumed elsewhere goes on alike.
constexpr float sampling_uniform(uint64_t key, int token) {
  return (static_cast<float>(mix_bits(key + token) >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace troupe::kernels
