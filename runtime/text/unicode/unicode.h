#pragma once

#include <string>
#include <string_view>

namespace troupe::unicode {

inline constexpr std::string_view kReplacement = "\uFFFD";

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }
inline std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.substr(bytes.starts_with("\uFEFF") ? 3 : 0);
}

bool is_valid(std::string_view bytes);
// Removes and returns all of `bytes` but an unfinished last character. Malformed parts become U+FFFD.
std::string take_finished(std::string& bytes);

// The rest take valid UTF-8. These two read a character and move `position` over it.
char32_t next(std::string_view text, size_t& position);
char32_t previous(std::string_view text, size_t& position);
void append(std::string& text, char32_t character);
size_t length(std::string_view text);

bool is_space(char32_t character);
bool is_letter(char32_t character);
bool is_word(char32_t character);
bool is_printable(char32_t character);

template <class Predicate>
std::string_view trim_start(std::string_view text, Predicate unwanted) {
  for (size_t end = 0; !text.empty() && unwanted(next(text, end)); end = 0) text.remove_prefix(end);
  return text;
}

template <class Predicate>
std::string_view trim_end(std::string_view text, Predicate unwanted) {
  for (size_t start = text.size(); !text.empty() && unwanted(previous(text, start));)
    text = text.substr(0, start);
  return text;
}

// Like string_view::find, but in linear time whatever the needle.
size_t find(std::string_view text, std::string_view needle, size_t from = 0);

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

enum class Form { nfc, nfd, nfkc, nfkd };
// Refuses a text that decomposes into more than `max_characters`.
std::string normalize(std::string_view text, Form form, size_t max_characters);

}  // namespace troupe::unicode
