#pragma once

#include <functional>
#include <optional>

#include "runtime/text/tokenizer/pattern.h"
#include "runtime/text/unicode/unicode.h"

// The steps that prepare a text for the model, as in Hugging Face's tokenizers.
namespace troupe::tokenizer {

inline constexpr std::string_view kSpaceMark = "▁";

using Normalizer = std::function<std::string(std::string_view text, Allowance&)>;

struct Piece {
  std::string_view text;
  bool starts_input;
};
using PieceSink = std::function<void(Piece)>;
using PreTokenizer = std::function<void(Piece, Allowance&, const PieceSink&)>;

Normalizer normalizing(unicode::Form form);
Normalizer replacing(Pattern pattern, std::string replacement);

// What becomes of a delimiter.
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };
PreTokenizer splitting(Pattern pattern, Delimiter delimiter, bool invert = false);

// Puts a space before each piece that has none.
PreTokenizer prefixing_space();

enum class PrependMark { always, first, never };
PreTokenizer marking_spaces(std::string mark, PrependMark prepend);

// GPT-2's alphabet has a printable character for each byte.
PreTokenizer spelling_bytes();
std::string spell_bytes(std::string_view bytes);
// Nothing if the text has a character outside that alphabet.
std::optional<std::string> unspell_bytes(std::string_view text);

}  // namespace troupe::tokenizer
