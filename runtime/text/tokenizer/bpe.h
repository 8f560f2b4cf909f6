#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace troupe::tokenizer {

inline constexpr int32_t kMaxTokenId = (1 << 21) - 1;
inline constexpr size_t kMaxTokenBytes = 4096;

// The tokens as a model spells them, by id and by name.
class Vocabulary {
 public:
  void add(std::string_view name, int64_t id);
  std::optional<int32_t> find(std::string_view name) const;
  // Empty for an id that is not in use.
  const std::vector<std::string>& names() const { return names_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::vector<std::string> names_;
};

// Refuses a token that is over the limits.
void check_token(std::string_view name, int64_t id);

// Byte-pair encoding, in O(n log n) for a word of n characters.
struct Bpe {
  // Of two possible merges the lower rank comes first, and of equal ranks the leftmost.
  void add_merge(int32_t left, int32_t right, int32_t merged, int32_t rank);
  void encode(const Vocabulary& vocabulary, std::string_view word, std::vector<int32_t>& tokens) const;

  std::optional<int32_t> unknown;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool whole_words_first = false;

 private:
  struct Merge {
    int32_t rank;
    int32_t merged;
  };
  std::vector<int32_t> spell(const Vocabulary& vocabulary, std::string_view word) const;

  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace troupe::tokenizer
