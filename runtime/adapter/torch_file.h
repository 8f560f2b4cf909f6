#pragma once

#include <list>
#include <string>
#include <string_view>

#include "runtime/adapter/content.h"

namespace troupe {

struct TorchFile {
  std::list<std::string> buffers;
  NamedTensors tensors;  // row-major, in `buffers`
};

// Reads what torch.save writes for a dictionary of tensors, and runs no code. Errors begin with `what`.
TorchFile read_torch_file(std::string_view file, std::string_view what);

}  // namespace troupe
