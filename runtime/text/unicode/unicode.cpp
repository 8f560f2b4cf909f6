#include "runtime/text/unicode/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime/common/error.h"

namespace troupe::unicode {
namespace {

// Sorting a run of combining marks takes a step for each pair of them.
constexpr size_t kMaxMarksInRow = 1000;
constexpr size_t kMaxPairsOfMarks = 50'000'000;

struct Sequence {
  size_t well_formed;  // how many bytes could begin a character
  size_t needed;       // zero if the first byte begins none
};

// Table 3-7 of the Unicode standard.
Sequence first_sequence(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {1, 0};
  Sequence sequence{1, lead < 0xE0 ? 2U : lead < 0xF0 ? 3U : 4U};
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (const uint8_t byte : bytes.substr(1, sequence.needed - 1)) {
    if (byte < low || byte > high) break;
    ++sequence.well_formed;
    low = 0x80;
    high = 0xBF;
  }
  return sequence;
}

bool in_categories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return first <= category && category <= last;
}

void check_combining_marks(std::string_view text) {
  for (size_t position = 0, run = 0, pairs = 0; position < text.size();) {
    const char32_t character = next(text, position);
    const bool halfwidth_mark = character == 0xFF9E || character == 0xFF9F;
    run =
        halfwidth_mark || in_categories(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME) ? run + 1 : 0;
    if (run > kMaxMarksInRow) refuse("the text has over {} combining marks in a row", kMaxMarksInRow);
    if ((pairs += run) > kMaxPairsOfMarks) refuse("the text has too many long runs of combining marks");
  }
}

}  // namespace

bool is_valid(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    if (sequence.well_formed != sequence.needed) return false;
    bytes.remove_prefix(sequence.needed);
  }
  return true;
}

std::string take_finished(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const auto [well_formed, needed] = first_sequence(rest);
    if (well_formed == rest.size() && well_formed < needed) break;
    text += well_formed == needed ? rest.substr(0, needed) : kReplacement;
    rest.remove_prefix(well_formed);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

char32_t next(std::string_view text, size_t& position) {
  utf8proc_int32_t character = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  const utf8proc_ssize_t size = utf8proc_iterate(bytes + position, text.size() - position, &character);
  if (size <= 0) refuse("the text is not valid UTF-8");
  position += size;
  return character;
}

char32_t previous(std::string_view text, size_t& position) {
  --position;
  while (position > 0 && is_continuation(text[position])) --position;
  size_t start = position;
  return next(text, start);
}

void append(std::string& text, char32_t character) {
  uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(character, bytes));
}

size_t length(std::string_view text) { return text.size() - std::ranges::count_if(text, is_continuation); }

bool is_space(char32_t character) {
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_word(char32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(character) == UTF8PROC_CATEGORY_PC;
}

bool is_printable(char32_t character) {
  return character == ' ' || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

size_t find(std::string_view text, std::string_view needle, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (needle.empty()) return from;
  if (text.empty()) return std::string_view::npos;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

std::string to_lower(std::string_view text) {
  std::string lower;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = next(text, position);
    append(lower, utf8proc_tolower(character));
    if (character == U'İ') lower += "\u0307";
  }
  return lower;
}

std::string to_upper(std::string_view text) {
  std::string upper;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = next(text, position);
    if (character == U'ß') {
      upper += "SS";
    } else {
      append(upper, utf8proc_toupper(character));
    }
  }
  return upper;
}

std::string normalize(std::string_view text, Form form, size_t max_characters) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  check_combining_marks(text);
  int options =
      UTF8PROC_STABLE | (form == Form::nfc || form == Form::nfkc ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE);
  if (form == Form::nfkc || form == Form::nfkd) options |= UTF8PROC_COMPAT;
  const auto flags = static_cast<utf8proc_option_t>(options);
  const auto checked = [](utf8proc_ssize_t size) -> size_t {
    if (size < 0) refuse("cannot normalise the text: {}", utf8proc_errmsg(size));
    return size;
  };
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  const size_t count = checked(utf8proc_decompose(bytes, text.size(), nullptr, 0, flags));
  if (count > max_characters) refuse("normalising grows the text to over {} characters", max_characters);
  // The result is written over the characters, and ends with a zero.
  std::vector<utf8proc_int32_t> characters(count + 1);
  checked(utf8proc_decompose(bytes, text.size(), characters.data(), count, flags));
  const size_t size = checked(utf8proc_reencode(characters.data(), count, flags));
  return {reinterpret_cast<const char*>(characters.data()), size};
}

}  // namespace troupe::unicode
