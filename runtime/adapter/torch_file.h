#pragma once

#include <list>
#include <string>
#include <string_view>

#include "runtime/adapter/content.h"

namespace troupe {

// How many times its own size a file may unpack to. Tensors may share a storage, as the six copies of a tied
// table do, but much more than that is a zip bomb.
inline constexpr size_t kMaxExpansion = 16;

struct TorchFile {
  std::list<std::string> buffers;
  NamedTensors tensors;  // row-major, in `buffers`
};

// Reads what torch.save writes for a dictionary of tensors, and runs no code. Errors begin with `what`.
// Refuses a file that unpacks to more than `max_bytes`.
TorchFile read_torch_file(std::string_view file, std::string_view what, size_t max_bytes = kMaxContentBytes);

}  // namespace troupe
