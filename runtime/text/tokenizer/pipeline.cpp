#include "runtime/text/tokenizer/pipeline.h"

#include <charconv>

#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {

void Pipeline::set_decoder(TokenDecoder decode, Allowance& allowance) {
  decoder = std::move(decode);
  token_bytes.reserve(vocabulary.names().size());
  for (const std::string& name : vocabulary.names()) {
    allowance.spend(name.size());
    token_bytes.push_back(name.empty() ? name : decoder(name));
  }
}

size_t Pipeline::memory_bytes() const {
  // token_bytes is at most half as large as the vocabulary, unless most ids are unused.
  return vocabulary.memory_bytes() * 3 / 2 + bpe.memory_bytes() + user_defined.memory_bytes() +
         memory_bytes_of(added_tokens);
}

std::string decode_byte_level(std::string_view name) {
  return unspell_bytes(name).value_or(std::string(name));
}

std::string decode_byte_fallback(std::string_view name) {
  uint8_t byte = 0;
  const bool names_byte = name.size() == 6 && name.starts_with("<0x") && name.ends_with('>') &&
                          std::from_chars(&name[3], &name[5], byte, 16).ptr == &name[5];
  return names_byte ? std::string(1, static_cast<char>(byte)) : std::string(name);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = unicode::find(text, from)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace troupe::tokenizer
