#include "runtime/text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "runtime/text/unicode/unicode.h"

namespace troupe {

Detokenizer::Detokenizer(ModelText text, std::span<const int32_t> prompt, bool skip_special_tokens)
    : text_(std::move(text)), skip_special_tokens_(skip_special_tokens) {
  at_start_ = std::ranges::none_of(prompt, [this](int32_t token) { return shows(token); });
}

bool Detokenizer::shows(int32_t token) const {
  const std::string_view bytes = text_.token_bytes(token);
  return !bytes.empty() && (!skip_special_tokens_ || !text_.is_special(token) || (wanted_ && wanted_(bytes)));
}

std::string Detokenizer::push(int32_t token) {
  if (!shows(token)) return {};
  if (std::exchange(at_start_, false)) {
    unfinished_ += text_.first_token_bytes(token);
  } else {
    unfinished_ += text_.token_bytes(token);
  }
  return unicode::take_finished(unfinished_);
}

std::string Detokenizer::finish() {
  return std::string(std::exchange(unfinished_, {}).empty() ? "" : unicode::kReplacement);
}

}  // namespace troupe
