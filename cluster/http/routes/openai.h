#pragma once

// What OpenAI's two generating routes share.

#include "cluster/http/routes/prompt_scores.h"

namespace troupe::http {

class OpenAiWriter : public Writer {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  // Reads the fields of both routes, into `request` and for itself.
  OpenAiWriter(const Call& call, Fields& fields, client::Request& request, const Names& names);

  Delivery delivery() const { return streams_ ? Delivery::events : Delivery::whole; }
  void stream(Call& call, const Choice& choice, const client::Update& update) final;
  void finish(Call& call, const std::vector<Choice>& choices) final;

 protected:
  // A piece of a streamed answer, or all of another.
  struct Part {
    const Choice& choice;
    bool first;
    bool last;
    const std::vector<client::Token>& prompt;
    const std::vector<client::Token>& tokens;
  };

  // Adds the route's own members to an item of `choices`.
  virtual void describe(const Part& part, Json& item) = 0;

  bool streams() const { return streams_; }
  const PromptScores& prompt_scores() const { return prompt_scores_; }
  std::string spell(const client::Piece& piece) const;

 private:
  void send_chunk(Call& call, const Choice& choice, const client::Update& update);
  Json item(const Part& part);
  Json envelope(const Choice& choice) const;

  Json head_;
  std::string chunk_start_;  // up to the opening of `choices`
  bool streams_;
  PromptScores prompt_scores_;
  bool predicted_ = false;
  bool final_usage_ = false;
  bool running_usage_ = false;
  bool with_token_ids_;
  bool spell_ids_;
  bool is_chat_;
  int n_;
  std::map<int, int> streamed_tokens_;  // by choice
};

void openai_completions(Call& call, Fields& fields);
void openai_chat(Call& call, Fields& fields);

Json total_usage(const std::vector<Choice>& choices, int n, bool predicted = false);
std::string text_of(const std::vector<client::Token>& tokens);

}  // namespace troupe::http
