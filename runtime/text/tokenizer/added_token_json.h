#pragma once

#include "runtime/common/json.h"
#include "runtime/text/tokenizer/added_tokens.h"

namespace troupe::tokenizer {

// Reads the object that describes an added token in tokenizer.json and in tokenizer_config.json.
inline AddedToken read_added_token(const SortedJson& entry) {
  const bool special = entry.value("special", false);
  return {.content = entry.at("content"),
          .id = entry.value("id", int64_t{-1}),
          .special = special,
          .normalized = entry.value("normalized", !special),
          .single_word = entry.value("single_word", false),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false)};
}

}  // namespace troupe::tokenizer
