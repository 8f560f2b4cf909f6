#pragma once
// A vocabulary as grammars see it, packed into one string: each token's length in two bytes, and then its
// bytes.

#include <string>
#include <string_view>
#include <vector>

namespace troupe {

inline void pack_token(std::string& vocabulary, std::string_view bytes) {
  vocabulary.append({static_cast<char>(bytes.size() >> 8), static_cast<char>(bytes.size())}).append(bytes);
}

inline std::vector<std::string> unpack_tokens(std::string_view vocabulary) {
  std::vector<std::string> tokens;
  while (vocabulary.size() >= 2) {
    const size_t size =
        static_cast<unsigned char>(vocabulary[0]) << 8 | static_cast<unsigned char>(vocabulary[1]);
    vocabulary.remove_prefix(2 + tokens.emplace_back(vocabulary.substr(2, size)).size());
  }
  return tokens;
}

}  // namespace troupe
