#pragma once

#include "cluster/http/generation.h"
#include "runtime/calls/answer_reader.h"

namespace troupe::http {

// Reads the answers of one chat request into thinking, content and calls.
class ChatAnswers {
 public:
  ChatAnswers(const Call& call, const client::Request& request, bool streams);
  ChatAnswers(const ChatAnswers&) = delete;

  std::vector<AnswerPart> read(const Choice& choice, const std::vector<client::Token>& tokens, bool last);

  // These two count what has been read so far.
  int calls(const Choice& choice) const { return answers_.at(choice.index).calls; }
  int thinking_tokens(const Choice& choice) const { return answers_.at(choice.index).thinking_tokens; }
  // Unique beyond this request.
  std::string call_id(const Choice& choice, int call, std::string_view prefix) const;

 private:
  struct Answer {
    AnswerReader reader;
    int calls = 0;
    int thinking_tokens = 0;
    bool drops_call = false;
  };

  AnswerReader::Options options_for(const client::Start& start);
  const TextParameters& text_parameters(const std::string& tool);

  std::map<std::string, Json> schemas_;  // of the tools whose calls are read
  std::map<std::string, TextParameters> text_parameters_;
  bool separates_thinking_;
  bool several_calls_;
  bool in_json_;
  bool streams_;
  std::string unique_;
  std::map<int, Answer> answers_;
};

}  // namespace troupe::http
