#include "runtime/text/tokenizer/steps.h"

#include <array>

namespace troupe::tokenizer {
namespace {

struct ByteAlphabet {
  std::array<char32_t, 256> characters{};
  std::array<int, 324> bytes{};

  constexpr ByteAlphabet() {
    bytes.fill(-1);
    char32_t spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      characters[byte] = printable ? byte : spare++;
      bytes[characters[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

bool stays_together(Delimiter delimiter, bool left_is_delimiter, bool right_is_delimiter) {
  switch (delimiter) {
    case Delimiter::merged_with_previous:
      return !left_is_delimiter && right_is_delimiter;
    case Delimiter::merged_with_next:
      return left_is_delimiter && !right_is_delimiter;
    case Delimiter::contiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

}  // namespace

Normalizer normalizing(unicode::Form form) {
  return [form](std::string_view text, Allowance&) { return unicode::normalize(text, form, kMaxTextBytes); };
}

Normalizer replacing(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text,
                                                                              Allowance& allowance) {
    std::string result;
    size_t done = 0;
    pattern.find_all(text, allowance, [&](Span match) {
      result.append(text.substr(done, match.begin - done)).append(replacement);
      allowance.check_size(result.size());
      done = match.end;
    });
    result += text.substr(done);
    return result;
  };
}

PreTokenizer splitting(Pattern pattern, Delimiter delimiter, bool invert) {
  return [pattern = std::move(pattern), delimiter, invert](Piece piece, Allowance& allowance,
                                                           const PieceSink& sink) {
    Span open{0, 0};
    bool ends_in_delimiter = false;
    const auto close = [&] {
      if (open.end > open.begin && !(ends_in_delimiter && delimiter == Delimiter::removed)) {
        sink({piece.text.substr(open.begin, open.end - open.begin), piece.starts_input && open.begin == 0});
      }
      open.begin = open.end;
    };
    const auto extend_to = [&](size_t end, bool is_delimiter) {
      if (end == open.end) return;
      if (!stays_together(delimiter, ends_in_delimiter, is_delimiter)) close();
      open.end = end;
      ends_in_delimiter = is_delimiter;
    };
    pattern.find_all(piece.text, allowance, [&](Span match) {
      extend_to(match.begin, invert);
      extend_to(match.end, !invert);
    });
    extend_to(piece.text.size(), invert);
    close();
  };
}

PreTokenizer prefixing_space() {
  return [](Piece piece, Allowance&, const PieceSink& sink) {
    sink({(piece.text.starts_with(' ') ? "" : " ") + std::string(piece.text), piece.starts_input});
  };
}

PreTokenizer marking_spaces(std::string mark, PrependMark prepend) {
  Normalizer replace_spaces = replacing(Pattern::literal(" "), mark);
  return [mark = std::move(mark), replace_spaces, prepend](Piece piece, Allowance& allowance,
                                                           const PieceSink& sink) {
    std::string text = replace_spaces(piece.text, allowance);
    const bool wanted =
        prepend == PrependMark::always || (prepend == PrependMark::first && piece.starts_input);
    if (wanted && !text.starts_with(mark)) text.insert(0, mark);
    sink({text, piece.starts_input});
  };
}

PreTokenizer spelling_bytes() {
  return [](Piece piece, Allowance&, const PieceSink& sink) {
    sink({spell_bytes(piece.text), piece.starts_input});
  };
}

std::string spell_bytes(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) unicode::append(text, kAlphabet.characters[byte]);
  return text;
}

std::optional<std::string> unspell_bytes(std::string_view text) {
  std::string bytes;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = unicode::next(text, position);
    if (character >= kAlphabet.bytes.size() || kAlphabet.bytes[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.bytes[character]);
  }
  return bytes;
}

}  // namespace troupe::tokenizer
