#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

namespace troupe {

inline constexpr std::string_view kBlanks = " \t\r\n";

// How much of the end of `text` may be the start of `mark`.
inline size_t overlap(std::string_view text, std::string_view mark) {
  size_t length = std::min(text.size(), mark.size());
  while (length > 0 && !text.ends_with(mark.substr(0, length))) --length;
  return length;
}

// Reads a text that may be unfinished. Once a result would depend on text that has yet to come, the scanner
// is starved, and takes nothing more.
class Scanner {
 public:
  Scanner(std::string_view text, bool complete) : rest_(text), complete_(complete) {}

  std::string_view rest() const { return rest_; }
  bool starved() const { return starved_; }
  bool complete() const { return complete_; }
  void skip(size_t count) { rest_.remove_prefix(count); }

  // The next character, or nothing at the end of the text.
  std::optional<char> peek() {
    starved_ |= rest_.empty() && !complete_;
    return starved_ || rest_.empty() ? std::nullopt : std::optional(rest_[0]);
  }

  void skip_any(std::string_view characters = kBlanks) {
    if (!starved_) skip(std::min(rest_.find_first_not_of(characters), rest_.size()));
  }

  bool take(std::string_view text) {
    if (starved_) return false;
    if (!rest_.starts_with(text)) {
      starved_ = !complete_ && text.starts_with(rest_);
      return false;
    }
    skip(text.size());
    return true;
  }

  // Like take(), but allows any blanks before `text` and wherever `text` has some. It takes all or nothing.
  bool take_loosely(std::string_view text) {
    const std::string_view before = rest_;
    for (Scanner words(text, true); words.skip_any(), words.peek();) {
      skip_any();
      if (take(words.until_any(kBlanks))) continue;
      rest_ = before;
      return false;
    }
    return !starved_;
  }

  // Up to the first of the characters, or the end.
  std::string_view until_any(std::string_view characters) {
    return advance(rest_.find_first_of(characters), 0);
  }

  // Up to the mark, or to what may become it.
  std::string_view until(std::string_view mark) {
    return advance(rest_.find(mark), complete_ ? 0 : overlap(rest_, mark));
  }

 private:
  std::string_view advance(size_t found, size_t doubtful) {
    if (starved_) return {};
    starved_ = found == std::string_view::npos && !complete_;
    const std::string_view taken = rest_.substr(0, std::min(found, rest_.size() - (starved_ ? doubtful : 0)));
    skip(taken.size());
    return taken;
  }

  std::string_view rest_;
  bool complete_;
  bool starved_ = false;
};

}  // namespace troupe
