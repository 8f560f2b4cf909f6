#pragma once

#include "cluster/http/routes/chat_answers.h"

namespace troupe::http {

// For the dialects whose one answer is a list of blocks: thinking, text or a call.
class BlockWriter : public Writer {
 public:
  BlockWriter(const Call& call, const client::Request& request, bool streams, const char* call_prefix);

  void stream(Call& call, const Choice& choice, const client::Update& update) final;
  void finish(Call& call, const std::vector<Choice>& choices) final;

 protected:
  struct Block {
    AnswerPart::Kind kind;
    std::string text;  // of a call, its arguments
    std::string name;  // these two are a call's
    std::string call_id;
  };

  // These five write a stream. `block` is the last one so far.
  virtual void begin(Call& call, const Choice& choice) = 0;
  virtual void open_block(Call& call, const Block& block) = 0;
  virtual void extend_block(Call& call, const Block& block, const std::string& text) = 0;
  virtual void close_block(Call& call, const Block& block) = 0;
  virtual void end(Call& call, const Choice& choice) = 0;
  // The reply that is not streamed.
  virtual Json whole(const Choice& choice) const = 0;

  const std::string model_;
  const std::string id_;
  ChatAnswers answers_;
  std::vector<Block> blocks_;
  bool cut_ = false;  // it has ended, at its length

 private:
  void add(Call& call, const Choice& choice, const std::vector<client::Token>& tokens, bool last);

  const bool streams_;
  const char* call_prefix_;
  bool begun_ = false;
  int calls_ = 0;
};

}  // namespace troupe::http
