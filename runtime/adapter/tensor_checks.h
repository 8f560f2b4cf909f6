#pragma once

// Checks on the shapes and values of an adapter's tensors. Each refuses by the tensor's key.

#include <string_view>

#include "runtime/adapter/changes.h"

namespace troupe {

void check_tensors(const AdapterChanges& changes, const Architecture& architecture);

// Returns one of two copies of a tied tensor, either of which may be null. Refuses with `advice` if they
// differ.
KeyedTensor same_tensor(KeyedTensor first, KeyedTensor second, std::string_view advice);
void require_transposed(KeyedTensor first, KeyedTensor second, std::string_view advice);

// For two keys that are spellings of one tensor.
[[noreturn]] void refuse_twins(KeyedTensor first, KeyedTensor second);
// For an update that lacks its lora_B, if it `has_down`, and otherwise its lora_A.
[[noreturn]] void refuse_half_update(KeyedTensor present, bool has_down);

// Refuses another shape, NaN and infinity. `tensor` may be null.
void check_tensor(KeyedTensor tensor, const std::vector<int64_t>& shape);

}  // namespace troupe
