#include "runtime/policy/prefixes.h"

#include <bit>

namespace troupe {

std::vector<PrefixMark> mark_prefixes(std::span<const int32_t> prompt, std::string_view scope) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  std::vector<PrefixMark> marks;
  const std::hash<std::string_view> hash_of;
  uint64_t hash = hash_of(scope);
  for (size_t begin = 0, end = 32; end <= prompt.size(); begin = end, end += std::bit_floor(end) / 2) {
    const std::span part = std::as_bytes(prompt.subspan(begin, end - begin));
    hash = hash * kOddMultiplier + hash_of({reinterpret_cast<const char*>(part.data()), part.size()});
    marks.push_back({hash, static_cast<int>(end)});
  }
  return marks;
}

}  // namespace troupe
