#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/backend.h"

namespace troupe {

using HostAllocator = std::function<kernels::HostBytes(size_t bytes)>;

// An adapter laid out for the kernels, over one base model. Immutable, and disposable.
struct Pack {
  kernels::HostBytes storage;
  std::span<const std::byte> tiles;  // within `storage`: what goes into the pool
  kernels::PackDirectory directory;
  // aLoRA: the adapter applies from the start of the last occurrence of these in the prompt. Empty: always.
  std::vector<kernels::TokenId> invocation;
  std::span<const std::byte> bytes;  // all of `storage`, which open_pack turns into this pack again
  // In a group's leader: the other shards' parts. None is larger than this one.
  std::vector<Pack> followers;
};

}  // namespace troupe
