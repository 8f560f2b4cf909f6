#include "runtime/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::jinja {
namespace {

constexpr int kMaxNesting = 100;
constexpr size_t kMaxNameBytes = 256;

std::string_view skip_spaces(std::string_view text) { return unicode::trim_start(text, is_python_space); }
bool is_digit(char character) { return character >= '0' && character <= '9'; }

// Jinja reads every line end as \n and drops the last one.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text(find_tag());
      if (skip("{#")) {
        skip_comment();
      } else if (skip_block_tag("raw")) {
        read_raw();
      } else if (!rest_.empty()) {
        read_tag();
      }
    }
    emit(Token::Kind::end, "the end");
    return std::move(tokens_);
  }

 private:
  int line() {
    line_ += static_cast<int>(std::count(source_.data() + counted_, rest_.data(), '\n'));
    counted_ = rest_.data() - source_.data();
    return line_;
  }
  void emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line()}); }
  [[noreturn]] void reject(std::string_view cause) { refuse("line {}: {}", line(), cause); }

  bool skip(std::string_view expected) {
    const bool found = rest_.starts_with(expected);
    if (found) rest_.remove_prefix(expected.size());
    return found;
  }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  size_t find_tag() const {
    for (size_t i = 0; i + 1 < rest_.size(); ++i) {
      if (rest_[i] == '{' && std::string_view("{%#").find(rest_[i + 1]) != std::string_view::npos) return i;
    }
    return rest_.size();
  }

  // The text before a tag, less the white space that this tag strips.
  void read_text(size_t size) {
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = take(size);
    const std::string_view sign = rest_.size() > 2 ? rest_.substr(2, 1) : "";
    if (sign == "-") {
      text = unicode::trim_end(text, is_python_space);
    } else if (sign != "+" && !rest_.empty() && !rest_.starts_with("{{")) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && skip_spaces(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(Token::Kind::text, text);
  }

  void skip_sign() {
    if (!skip("-")) skip("+");
  }

  // Skips "%}", "#}" or "}}", with its sign and the white space that it strips.
  bool skip_tag_end(const std::string& closer, bool trims_line_end) {
    if (skip("-" + closer)) {
      rest_ = skip_spaces(rest_);
      return true;
    }
    if (closer != "}}" && skip("+" + closer)) return true;
    if (!skip(closer)) return false;
    if (trims_line_end) skip("\n");
    return true;
  }

  void skip_comment() {
    skip_sign();
    while (!skip_tag_end("#}", true)) {
      if (take(1).empty()) reject("a comment is not closed");
    }
  }

  bool skip_block_tag(std::string_view name) {
    const std::string_view before = rest_;
    if (skip("{%")) {
      skip_sign();
      rest_ = skip_spaces(rest_);
      if (skip(name)) {
        rest_ = skip_spaces(rest_);
        if (skip_tag_end("%}", name != "raw")) return true;
      }
    }
    rest_ = before;
    return false;
  }

  void read_raw() {
    const std::string_view content = rest_;
    for (size_t size = 0; size < content.size(); ++size) {
      rest_ = content.substr(size);
      if (!skip_block_tag("endraw")) continue;
      rest_ = content;
      read_text(size);
      skip_block_tag("endraw");
      return;
    }
    reject("a raw block is not closed");
  }

  void read_tag() {
    const bool block = take(2) == "{%";
    skip_sign();
    emit(block ? Token::Kind::block_begin : Token::Kind::output_begin, "a tag");
    for (int open_braces = 0;;) {
      rest_ = skip_spaces(rest_);
      if (rest_.empty()) reject("a tag is not closed");
      if (open_braces == 0 && skip_tag_end(block ? "%}" : "}}", block)) break;
      open_braces += (rest_[0] == '{') - (rest_[0] == '}');
      read_word();
    }
    emit(Token::Kind::tag_end, "the end of the tag");
  }

  void read_word() {
    if (rest_[0] == '"' || rest_[0] == '\'') return read_string();
    if (is_digit(rest_[0])) return read_number();
    if (const size_t size = rest_.size() - unicode::trim_start(rest_, unicode::is_word).size()) {
      if (size > kMaxNameBytes) reject("a name is too long");
      return emit(Token::Kind::name, take(size));
    }
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (skip(symbol)) return emit(Token::Kind::symbol, symbol);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(rest_[0]) == std::string_view::npos) {
      reject("a tag holds a character that means nothing there");
    }
    emit(Token::Kind::symbol, take(1));
  }

  void read_number() {
    const bool is_index = tokens_.back().kind == Token::Kind::symbol && tokens_.back().text == ".";
    double ignored = 0;
    const char* end = rest_.data() + rest_.size();
    end = is_index ? std::find_if_not(rest_.data(), end, is_digit)
                   : std::from_chars(rest_.data(), end, ignored).ptr;
    emit(Token::Kind::number, take(end - rest_.data() - (end[-1] == '.')));
  }

  void read_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty()) reject("a string is not closed");
      if (skip("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    emit(Token::Kind::string, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kCodes = "ntrabfv\\'\"";
    constexpr std::string_view kMeanings = "\n\t\r\a\b\f\v\\'\"";
    if (rest_.empty() || skip("\n")) return;
    if (kCodes.find(rest_[0]) != std::string_view::npos)
      return text.push_back(kMeanings[kCodes.find(take(1))]);

    const size_t hex_digits = skip("x") ? 2 : skip("u") ? 4 : skip("U") ? 8 : 0;
    const std::string_view digits = rest_.substr(0, hex_digits > 0 ? hex_digits : 3);
    uint32_t character = 0;
    const size_t used =
        std::from_chars(digits.begin(), digits.end(), character, hex_digits > 0 ? 16 : 8).ptr -
        digits.begin();
    if (used < hex_digits || character > 0x10FFFF || (character >= 0xD800 && character < 0xE000)) {
      reject("a string has a bad escape");
    }
    unicode::append(text, take(used).empty() ? '\\' : character);
  }

  std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  size_t counted_ = 0;
  int line_ = 1;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(with_plain_line_ends(source)).run(); }

bool TokenStream::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == word;
}

bool TokenStream::passed_variable(size_t start, std::string_view name) const {
  for (size_t i = start; i < position_; ++i) {
    if (tokens_[i].kind == Token::Kind::name && tokens_[i].text == name && tokens_[i - 1].text != ".")
      return true;
  }
  return false;
}

bool TokenStream::accept(std::string_view word) {
  const bool found = at(word);
  position_ += found;
  return found;
}

void TokenStream::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("'{}'", word));
}

const std::string& TokenStream::take(Token::Kind kind, std::string_view wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return tokens_[position_++].text;
}

void TokenStream::unexpected(std::string_view wanted) const {
  refuse("line {}: expected {}, but found {:.100}", peek().line, wanted, peek().text);
}

TokenStream::Level::Level(TokenStream& stream) : stream_(stream) {
  if (++stream.depth_ > kMaxNesting)
    refuse("line {}: it nests deeper than {} levels", stream.peek().line, kMaxNesting);
}

}  // namespace troupe::jinja
