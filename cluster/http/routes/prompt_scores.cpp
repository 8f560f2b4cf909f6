#include "cluster/http/routes/prompt_scores.h"

namespace troupe::http {

PromptScores::PromptScores(Fields& fields, bool streams)
    : alternatives_(fields.integer("prompt_logprobs", 0, kMaxTopLogprobs)) {
  if (wanted() && streams) fields.refuse("prompt_logprobs", "can't be given with stream");
}

void PromptScores::ask(client::Request& request) const {
  request.score_prompt |= wanted();
  request.top_logprobs = std::max(request.top_logprobs, alternatives_.value_or(0));
}

Json PromptScores::describe(const std::vector<client::Token>& prompt) const {
  Json all = Json::array();
  for (const client::Token& token : prompt) {
    if (all.empty()) {
      all.push_back(nullptr);
      continue;
    }
    Json by_id = object_with_room(*alternatives_ + 1);
    const auto add = [&](const client::Piece& piece, int rank) {
      by_id.emplace(std::to_string(piece.id),
                    Json{{"logprob", piece.logprob}, {"rank", rank}, {"decoded_token", piece.text}});
    };
    add(token.piece, token.rank);
    int rank = 0;
    for (const client::Piece& piece : likeliest(token, *alternatives_)) add(piece, ++rank);
    all.push_back(std::move(by_id));
  }
  return all;
}

}  // namespace troupe::http
