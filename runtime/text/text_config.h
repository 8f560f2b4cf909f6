#pragma once

#include <map>
#include <optional>
#include <set>

#include "runtime/text/model_text.h"
#include "runtime/text/tokenizer/added_tokens.h"

namespace troupe {

// What the small text files of one folder say. Whatever they leave out is empty.
struct TextConfig {
  explicit TextConfig(const TextFiles& files);

  std::vector<tokenizer::AddedToken> added_tokens;
  std::map<std::string, std::string> named_tokens;  // such as eos_token
  // These three apply only to a tokenizer.model.
  std::optional<bool> add_bos;
  std::optional<bool> add_eos;
  std::optional<bool> legacy;

  std::map<std::string, std::string> chat_templates;  // "default", and perhaps "tool_use"
  std::set<int32_t> eos_tokens;
  std::optional<int32_t> padding_token;  // of config.json
  SamplingDefaults sampling;

  // Fills in what an adapter's files lack, but for tokens by id, which depend on the vocabulary.
  void inherit(const TextConfig& base);
  // An estimate of what it takes once its templates are parsed.
  size_t memory_bytes() const;
};

// Runs `read`, and puts the file's name before the message of whatever it throws.
void reading_file(std::string_view name, const std::function<void()>& read);

}  // namespace troupe
