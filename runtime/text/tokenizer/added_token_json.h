#pragma once

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/text/tokenizer/added_tokens.h"

namespace troupe::tokenizer {

inline int64_t read_token_id(const SortedJson& id) {
  if (!id.is_number_integer()) refuse("a token id must be a whole number");
  return id.get<int64_t>();
}

// Reads the object that describes an added token in tokenizer.json and in tokenizer_config.json.
inline AddedToken read_added_token(const SortedJson& entry) {
  const bool special = entry.value("special", false);
  return {.content = entry.at("content"),
          .id = entry.contains("id") ? read_token_id(entry.at("id")) : -1,
          .special = special,
          .normalized = entry.value("normalized", !special),
          .single_word = entry.value("single_word", false),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false)};
}

}  // namespace troupe::tokenizer
