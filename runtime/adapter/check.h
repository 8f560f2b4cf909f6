#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/adapter/content.h"
#include "runtime/model/architecture.h"

namespace troupe {

struct AdapterSummary {
  std::vector<std::string> kinds;    // such as "LoRA", "DoRA", "own head"
  std::vector<int> ranks;            // ascending, each once
  std::vector<std::string> modules;  // the last part of their paths, such as "q_proj", each once
  int changed_modules = 0;
  int vocab = 0;           // its requests' token ids are below this
  std::string base_model;  // as its config names it; may be empty
  size_t parameters = 0;
  size_t content_bytes = 0;
  // In the pool. An upper bound unless `exact`: what equals the base's weights is left out of the pack.
  size_t pack_bytes = 0;
  bool exact = true;
  size_t load_bytes = 0;  // the most that a node holds while it makes the pack: the content and the pack
  std::vector<std::string> text_files;
  std::vector<std::string> warnings;
};

// Accounts for every tensor and config field, or throws an invalid Error that names the cause and what to do.
// Needs no weights. `model` is the base's hub id or folder, for a warning if the adapter names another.
AdapterSummary check_adapter(const AdapterContent& content, const Architecture& architecture,
                             std::string_view model = {});

// Lines for a person to read, warnings included.
std::string describe(const AdapterSummary& summary);

}  // namespace troupe
