#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/common/json.h"

namespace troupe::test {

struct RawTensor {
  std::string type;
  std::vector<int64_t> shape;
  std::string bytes;
};

// One of tests/data/models, to be changed and saved elsewhere. Nothing is checked.
struct RawCheckpoint {
  explicit RawCheckpoint(const std::string& name);

  void save(const std::filesystem::path& folder) const;

  Json config;  // with the quantisation's settings, wherever the model has those
  std::map<std::string, RawTensor> tensors;
};

}  // namespace troupe::test
