#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/text/tokenizer/allowance.h"

struct pcre2_real_code_8;

namespace troupe::tokenizer {

inline constexpr size_t kMaxPatternBytes = 4096;

struct Span {
  size_t begin;
  size_t end;
};

using SpanSink = std::function<void(Span)>;

// A string or a regular expression to look for in valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string text);
  // In the dialect of Oniguruma, which Hugging Face uses, as far as PCRE2 shares it.
  static Pattern regex(std::string_view expression);

  // The matches that aren't empty, from left to right.
  void find_all(std::string_view text, Allowance& allowance, const SpanSink& sink) const;

 private:
  void match_all(std::string_view text, Allowance& allowance, const SpanSink& sink) const;

  std::string literal_;
  std::shared_ptr<pcre2_real_code_8> regex_;
};

}  // namespace troupe::tokenizer
