#pragma once

#include <functional>

#include "runtime/text/model_text.h"

namespace troupe {

// Turns a stream of tokens into text. Each piece is valid UTF-8: part of a character waits for the rest.
class Detokenizer {
 public:
  // The text continues `prompt`, so a leading space is kept, unless the prompt holds no text.
  explicit Detokenizer(ModelText text, std::span<const int32_t> prompt = {}, bool skip_special_tokens = true);
  // The special tokens that this picks out are not skipped.
  void keep_special(std::function<bool(std::string_view)> wanted) { wanted_ = std::move(wanted); }
  void keep_leading_space() { at_start_ = false; }

  std::string push(int32_t token);
  // What is left at the end: U+FFFD for an unfinished character.
  std::string finish();

 private:
  bool shows(int32_t token) const;

  ModelText text_;
  bool skip_special_tokens_;
  std::function<bool(std::string_view)> wanted_;
  bool at_start_ = true;
  std::string unfinished_;
};

}  // namespace troupe
