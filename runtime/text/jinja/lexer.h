#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace troupe::jinja {

struct Token {
  enum class Kind { text, output_begin, block_begin, tag_end, name, string, number, symbol, end };
  Kind kind;
  std::string text;  // of a string: its content
  int line;
};

// Applies white-space control, with trim_blocks and lstrip_blocks on, and drops comments.
std::vector<Token> tokenize(std::string_view source);

// Reads tokens in order, for the parsers.
class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  // These three look for a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& take(Token::Kind kind, std::string_view wanted);
  size_t position() const { return position_; }
  // Whether a variable of this name stands between `start` and here.
  bool passed_variable(size_t start, std::string_view name) const;
  [[noreturn]] void unexpected(std::string_view wanted) const;

  // Marks a level of the parser's recursion, and refuses one too many.
  class Level {
   public:
    explicit Level(TokenStream& stream);
    ~Level() { --stream_.depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    TokenStream& stream_;
  };

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace troupe::jinja
