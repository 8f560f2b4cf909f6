#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace troupe {

// Stands for a prompt's first `tokens` tokens.
struct PrefixMark {
  uint64_t hash = 0;
  int tokens = 0;
};

// Marks at lengths that grow by half or a third, shortest first. Only prompts of one `scope` share any.
std::vector<PrefixMark> mark_prefixes(std::span<const int32_t> prompt, std::string_view scope);

}  // namespace troupe
