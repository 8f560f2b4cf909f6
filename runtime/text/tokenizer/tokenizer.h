#pragma once

#include <memory>

#include "runtime/text/tokenizer/pipeline.h"

namespace troupe::tokenizer {

// A pipeline, and the tokens that a model's or an adapter's configs add to it.
class Tokenizer {
 public:
  // A token with an id replaces the one that had this id. One without is left out if it is already added.
  Tokenizer(std::shared_ptr<const Pipeline> pipeline, const std::vector<AddedToken>& more_tokens);

  // Without the pipeline's prefix and suffix. Nothing if there are more than `max_tokens`.
  std::optional<std::vector<int32_t>> encode(std::string_view text, size_t max_tokens) const;
  std::optional<int32_t> find(const std::string& name) const;
  std::string_view token_bytes(int32_t token) const;
  bool is_special(int32_t token) const;
  int32_t size() const { return size_; }
  // Leaves out the pipeline, which other tokenizers may share.
  size_t memory_bytes() const;

 private:
  struct Added {
    std::string bytes;
    bool special;
  };
  std::string normalize(std::string_view text, Allowance& allowance) const;
  void encode_piece(Piece piece, size_t step, Allowance& allowance, std::vector<int32_t>& tokens) const;

  std::shared_ptr<const Pipeline> pipeline_;
  int32_t size_;
  size_t added_bytes_ = 0;
  std::unordered_map<std::string, int32_t> added_ids_;
  std::unordered_map<int32_t, Added> added_;
  AddedTokenMatcher raw_matcher_;
  AddedTokenMatcher normalized_matcher_;
};

}  // namespace troupe::tokenizer
