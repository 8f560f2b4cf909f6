#pragma once

// Checks on the shapes and values of an adapter's tensors. Each refuses by the tensor's key.

#include <string_view>

#include "runtime/adapter/changes.h"

namespace troupe {

void check_tensors(const AdapterChanges& changes, const Architecture& architecture);

// Of two copies of one tensor, either of which may be missing. `advice` is for when they differ.
KeyedTensor same_tensor(KeyedTensor first, KeyedTensor second, std::string_view advice);
void require_transposed(KeyedTensor first, KeyedTensor second, std::string_view advice);

// Refuses another shape, NaN and infinity. `tensor` may be null.
void check_tensor(KeyedTensor tensor, const std::vector<int64_t>& shape);

}  // namespace troupe
