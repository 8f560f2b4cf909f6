#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

// File name → bytes.
using TextFiles = std::map<std::string, std::string>;

// The files of a model or an adapter that bear on its text.
inline constexpr std::string_view kTextFileNames[] = {"tokenizer.json",
                                                      "tokenizer.model",
                                                      "qwen.tiktoken",
                                                      "tokenizer_config.json",
                                                      "added_tokens.json",
                                                      "special_tokens_map.json",
                                                      "chat_template.jinja",
                                                      "chat_template.json",
                                                      "config.json",
                                                      "generation_config.json",
                                                      "additional_chat_templates/tool_use.jinja"};
inline constexpr size_t kMaxTextFileBytes = 64 << 20;

// Reads those of kTextFileNames that the folder has.
TextFiles read_text_files(const std::filesystem::path& folder);

// What generation_config.json sets.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> max_new_tokens;

  // A JSON object of the fields that are set.
  std::string json() const;
};

// The input of a chat template, as JSON text.
struct Chat {
  std::string messages;  // an array
  std::string tools;     // an array, or empty
  std::string kwargs;    // an object of further variables, or empty
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// A model's tokenizer, chat template and stop tokens. Immutable, cheap to copy and safe to share between
// threads. Everything here throws Error(invalid), with the cause, on input that it can't honour.
class ModelText {
 public:
  explicit ModelText(TextFiles files);
  // An adapter's text: its own files, and this one's for what it lacks. An equal tokenizer is shared.
  ModelText overlaid_with(TextFiles adapter_files) const;
  // Replaces the chat template. An adapter that only brings a copy of the old one, as trainers save it, gets
  // the new one too.
  ModelText with_chat_template(const std::string& source) const;

  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;
  // Nothing if there are more than `max_tokens`, which it finds out without encoding the rest.
  std::optional<std::vector<int32_t>> encode_at_most(size_t max_tokens, std::string_view text,
                                                     bool add_special_tokens = true) const;
  // Always valid UTF-8. Ids that the tokenizer lacks decode to nothing.
  std::string decode(std::span<const int32_t> tokens, bool skip_special_tokens = false) const;
  // What the token adds in the middle of a text. May be part of a character.
  std::string_view token_bytes(int32_t token) const;
  bool is_special(int32_t token) const;
  // One more than the largest id.
  int32_t vocabulary_size() const;

  bool has_chat_template() const;
  // Whether the chat template's source has this text.
  bool template_mentions(std::string_view text) const;
  bool has_token(const std::string& name) const;
  // Equal for texts that share their tokenizer, as long as any of them lives.
  std::shared_ptr<const void> tokenizer_identity() const;
  // The result has the special tokens that it needs: encode it without adding any.
  std::string render_chat(const Chat& chat) const;

  // Every id that ends an answer, in ascending order.
  const std::vector<int32_t>& eos_tokens() const;
  // The model's own pad_token_id, which a classifier passes over at a prompt's end.
  std::optional<int32_t> padding_token() const;
  const SamplingDefaults& sampling_defaults() const;
  // Only what an adapter's own generation_config.json sets.
  const SamplingDefaults& adapter_defaults() const;
  // Roughly what an adapter's text holds beyond its base's.
  size_t own_memory_bytes() const;

 private:
  friend class Detokenizer;
  struct Parts;
  // What the token adds at the start of a text.
  std::string first_token_bytes(int32_t token) const;
  explicit ModelText(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace troupe
