#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace troupe::tokenizer {

inline constexpr int32_t kMaxTokenId = (1 << 21) - 1;
inline constexpr size_t kMaxTokenBytes = 4096;

// Refuses a token that is over the limits.
void check_token(std::string_view name, int64_t id);

// The tokens as a model spells them, by id and by name.
class Vocabulary {
 public:
  static constexpr uint64_t kWholeToken = 1 << 24;

  void add(std::string_view name, int64_t id);
  std::optional<int32_t> find(std::string_view name) const;
  // Empty for an id that is not in use.
  const std::vector<std::string>& names() const { return names_; }

  // Whether some token has these two bytes side by side.
  bool joins(uint8_t left, uint8_t right) const { return !ids_tell_names_ || byte_pairs_[left << 8 | right]; }
  // A character with this first byte takes up at least this share of a token after merging, in units of 1 /
  // kWholeToken. The sum tells early that a text has too many tokens.
  uint64_t least_share(uint8_t byte) const {
    return ids_tell_names_ ? kWholeToken / std::max<uint16_t>(longest_with_[byte], 1) : 0;
  }

  size_t memory_bytes() const { return 32 * names_.capacity() + 80 * ids_.size() + 2 * name_bytes_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::vector<std::string> names_;
  std::bitset<1 << 16> byte_pairs_;
  std::array<uint16_t, 256> longest_with_{};  // by byte: the most characters in a name that has it
  size_t name_bytes_ = 0;
  bool ids_tell_names_ = true;  // false if a name is empty or two share an id: then any ids may merge
};

}  // namespace troupe::tokenizer
