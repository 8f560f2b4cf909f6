#pragma once

#include "runtime/text/tokenizer/added_tokens.h"
#include "runtime/text/tokenizer/bpe.h"
#include "runtime/text/tokenizer/steps.h"

namespace troupe::tokenizer {

// How the first token of a text loses the space that encoding put before it.
enum class LeadingSpace { kept, first_dropped, all_dropped };

using TokenDecoder = std::function<std::string(std::string_view name)>;

// What a tokenizer's main file defines. It is large, so adapters share it.
struct Pipeline {
  Vocabulary vocabulary;
  std::vector<AddedToken> added_tokens;

  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  AddedTokenMatcher user_defined;  // SentencePiece's symbols that merge with nothing
  Bpe bpe;
  std::vector<int32_t> prefix;  // the special tokens around a text
  std::vector<int32_t> suffix;

  TokenDecoder decoder;
  std::vector<std::string> token_bytes;  // the decoder's answer for the whole vocabulary
  LeadingSpace leading_space = LeadingSpace::kept;

  void set_decoder(TokenDecoder decode, Allowance& allowance);
  size_t memory_bytes() const;
};

std::string decode_byte_level(std::string_view name);
// Turns a name such as <0x0A> into its byte, and leaves others as they are.
std::string decode_byte_fallback(std::string_view name);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Hugging Face's tokenizer.json.
Pipeline read_tokenizer_json(std::string_view bytes);
// SentencePiece's tokenizer.model. With `legacy`, text that follows an added token also gets a leading space.
Pipeline read_sentencepiece(std::string_view bytes, bool legacy);
// Qwen 1's qwen.tiktoken.
Pipeline read_qwen_tiktoken(std::string_view bytes);

}  // namespace troupe::tokenizer
