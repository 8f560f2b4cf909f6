#include "runtime/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdlib>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::tokenizer {
namespace {

constexpr uint32_t kMaxHeapKibibytes = 1024;

std::string describe_pcre2_error(int code) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(code, message, sizeof(message));
  return reinterpret_cast<const char*>(message);
}

// PCRE2's \s also matches U+180E, which is no longer white space.
std::string with_unicode_spaces(std::string_view expression) {
  std::string result;
  for (size_t i = 0; i < expression.size(); ++i) {
    result += expression[i];
    if (expression[i] != '\\' || ++i == expression.size()) continue;
    const char escaped = expression[i];
    result += escaped == 's' ? "p{White_Space}" : escaped == 'S' ? "P{White_Space}" : std::string(1, escaped);
  }
  return result;
}

struct Progress {
  Allowance& allowance;
  size_t position = 0;
};

// Runs before each item of the expression. PCRE2's own limit starts afresh at each position in the text
// and doesn't count scanning, so it would let quadratic work through.
int charge_progress(pcre2_callout_block* block, void* data) {
  auto& progress = *static_cast<Progress*>(data);
  const size_t distance = std::abs(static_cast<ptrdiff_t>(block->current_position - progress.position));
  progress.position = block->current_position;
  return progress.allowance.try_spend(1 + distance) ? 0 : PCRE2_ERROR_MATCHLIMIT;
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  if (text.empty()) refuse("a pattern is empty");
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view expression) {
  if (expression.size() > kMaxPatternBytes) refuse("a regex is longer than {} bytes", kMaxPatternBytes);
  // On a run of flags one \X* takes quadratic time, with no callout between.
  if (expression.find("\\X") != std::string_view::npos) refuse("a regex with \\X is not supported");
  const std::string source = with_unicode_spaces(expression);
  constexpr uint32_t kOptions =
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
  int error = 0;
  PCRE2_SIZE offset = 0;
  Pattern pattern;
  pattern.regex_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), kOptions,
                                     &error, &offset, nullptr),
                       pcre2_code_free);
  if (!pattern.regex_) refuse("the regex {} is not valid: {}", expression, describe_pcre2_error(error));
  pcre2_jit_compile(pattern.regex_.get(), PCRE2_JIT_COMPLETE);
  return pattern;
}

void Pattern::find_all(std::string_view text, Allowance& allowance, const SpanSink& sink) const {
  allowance.spend(text.size());
  if (regex_) return match_all(text, allowance, sink);
  for (size_t at = 0; (at = unicode::find(text, literal_, at)) != std::string_view::npos;
       at += literal_.size()) {
    sink({at, at + literal_.size()});
  }
}

void Pattern::match_all(std::string_view text, Allowance& allowance, const SpanSink& sink) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  Progress progress{allowance};
  pcre2_set_callout(context.get(), charge_progress, &progress);
  pcre2_set_match_limit(context.get(), UINT32_MAX);
  pcre2_set_heap_limit(context.get(), kMaxHeapKibibytes);

  for (size_t at = 0; at < text.size();) {
    const int result = pcre2_match(regex_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0)
      refuse("the tokenizer's regex takes too much work on this text: {}", describe_pcre2_error(result));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    if (bounds[0] < at || bounds[1] <= bounds[0]) refuse("the tokenizer's regex matches backwards");
    at = bounds[1];
    sink({bounds[0], bounds[1]});
  }
}

}  // namespace troupe::tokenizer
