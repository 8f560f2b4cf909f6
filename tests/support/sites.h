#pragma once

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/model/architecture.h"

namespace troupe::test {

inline int site_at(const Architecture& model, std::string_view path) {
  const auto module = std::ranges::find(model.modules, path, &Module::path);
  if (module == model.modules.end()) fail(ErrorKind::not_found, "the model has no {}", path);
  return static_cast<int>(module - model.modules.begin());
}

}  // namespace troupe::test
