#pragma once

// The one path from any dialect to the cluster and back.

#include "cluster/http/call.h"
#include "cluster/http/finish_names.h"

namespace troupe::http {

// Stands for minus infinity, which JSON lacks.
inline constexpr float kLeastLogprob = -9999;

// One answer, as far as it has come.
struct Choice {
  int index = 0;   // among all prompts' answers
  int prompt = 0;  // which request it answers
  client::Start start;
  std::string text;
  std::vector<client::Token> prompt_tokens;  // these two stay empty in a stream
  std::vector<client::Token> tokens;
  client::Finish finish;
};

enum class Delivery {
  whole,
  padded,  // whole, after signs of life that keep a waiting client from timing out
  events,
};

// A dialect's half of a generation. It may be called off the loop: see Call::run_sized.
class Writer {
 public:
  virtual ~Writer() = default;
  // Only with Delivery::events. `choice` already includes `update`.
  virtual void stream(Call& call, const Choice& choice, const client::Update& update) = 0;
  // Ends the reply.
  virtual void finish(Call& call, const std::vector<Choice>& choices) = 0;
};

// Runs the requests, which differ only in their prompts, as the caller's tenant and on one version of their
// adapter. They are cancelled if the client leaves.
void generate(Call& call, std::vector<client::Request> requests, Delivery delivery,
              std::unique_ptr<Writer> writer);

// Replies with `head` and a list of that `name`. One choice is written at a time, since as a Json it takes
// several times the memory of its text.
void reply_with_choices(Call& call, const Json& head, const std::vector<Choice>& choices,
                        const std::function<Json(const Choice&)>& describe, const char* name = "choices");

// Gives a chat those of the server's chat_template_kwargs that it lacks.
void add_template_defaults(const Call& call, client::Prompt& prompt);

// Of the bad words, the allowed tokens and the constraint, which each prompt has a copy of.
size_t list_bytes(const client::Request& request);

// A name as LoRAX takes it: one that nothing has yet is loaded if it is a path, a URL or a hub id.
client::Model model_or_source(const std::string& name);

}  // namespace troupe::http
