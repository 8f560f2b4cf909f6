#pragma once

// vLLM's `prompt_logprobs`, which three routes take.

#include "cluster/http/routes/inputs.h"

namespace troupe::http {

class PromptScores {
 public:
  PromptScores(Fields& fields, bool streams);

  bool wanted() const { return alternatives_.has_value(); }
  // Call it after the request's own `top_logprobs` is set. It may raise that.
  void ask(client::Request& request) const;
  Json describe(const std::vector<client::Token>& prompt) const;

 private:
  std::optional<int> alternatives_;
};

// A token has as many alternatives as either the prompt or the answer asked for.
inline std::span<const client::Piece> likeliest(const client::Token& token, size_t count) {
  return std::span(token.top).first(std::min(count, token.top.size()));
}

}  // namespace troupe::http
