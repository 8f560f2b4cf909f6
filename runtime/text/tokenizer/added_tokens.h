#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/text/tokenizer/steps.h"

namespace troupe::tokenizer {

inline constexpr size_t kMaxAddedTokens = 1 << 18;
inline constexpr size_t kMaxAddedTokenBytes = 4 << 20;  // in all

// A token that is cut out of the text before the model sees it.
struct AddedToken {
  std::string content;
  int64_t id = -1;  // if negative: the id of the same content, or else the next free one
  bool special = false;
  bool normalized = false;   // is looked for in the normalised text
  bool single_word = false;  // doesn't match inside a word
  bool lstrip = false;       // swallows white space on its left
  bool rstrip = false;
};

void check_added_token_count(size_t count);
size_t memory_bytes_of(const std::vector<AddedToken>& tokens);

class AddedTokenMatcher {
 public:
  void add(const AddedToken& token);
  // Appends the leftmost, longest matches to `tokens`, and hands what lies between them to `sink`, in order.
  void split(Piece piece, Allowance& allowance, std::vector<int32_t>& tokens, const PieceSink& sink) const;
  size_t memory_bytes() const { return 48 * edges_.size() + 128 * ends_.size(); }

 private:
  const AddedToken* longest_at_start(std::string_view text, Allowance& allowance) const;

  // A trie whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> edges_;  // (node, byte) → node
  std::unordered_map<uint32_t, AddedToken> ends_;
  std::bitset<256> first_bytes_;
};

}  // namespace troupe::tokenizer
