#pragma once

#include "runtime/text/tokenizer/allowance.h"
#include "runtime/text/tokenizer/vocabulary.h"

namespace troupe::tokenizer {

// Byte-pair encoding, in O(n log n) for a word of n characters. Of two possible merges the lower rank comes
// first, and of equal ranks the leftmost.
class Bpe {
 public:
  static constexpr int32_t kNeverMerged = -1;

  // Hugging Face lists the pairs that merge.
  void add_merge(int32_t left, int32_t right, int32_t merged, int32_t rank);
  // SentencePiece and tiktoken instead merge any two neighbours that spell a token. `ranks` has one for each
  // token id.
  void merge_by_spelling(std::vector<int32_t> ranks) { ranks_ = std::move(ranks); }

  void encode(const Vocabulary& vocabulary, std::string_view word, Allowance& allowance,
              std::vector<int32_t>& tokens) const;
  size_t memory_bytes() const { return 48 * merges_.size() + 4 * ranks_.size(); }

  std::optional<int32_t> unknown;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool whole_words_first = false;

 private:
  class Part;
  struct Merge {
    int32_t rank;
    int32_t merged;
  };

  std::unordered_map<uint64_t, Merge> merges_;
  std::vector<int32_t> ranks_;
};

}  // namespace troupe::tokenizer
