#include "cluster/http/routes/chat_answers.h"
#include "cluster/http/routes/openai.h"

namespace troupe::http {
namespace {

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(const Call& call, Fields& fields, client::Request& request)
      : OpenAiWriter(call, fields, request, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        logprobs_(fields.flag("logprobs")),
        alternatives_(fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0)),
        with_thinking_(fields.boolean("include_reasoning").value_or(true)),
        answers_(call, request, streams()) {
    if (alternatives_ > 0 && !logprobs_) fields.refuse("top_logprobs", "needs logprobs to be true");
    request.top_logprobs = alternatives_;
    prompt_scores().ask(request);
    const auto older_name = fields.integer("max_tokens", 1);
    request.max_tokens = fields.integer("max_completion_tokens", 1);
    if (!request.max_tokens) request.max_tokens = older_name;
    request.file_defaults.max_tokens = !request.max_tokens;
  }

 private:
  void describe(const Part& part, Json& item) override {
    Json message = object_with_room(5);
    if (part.first) message["role"] = "assistant";
    std::string content, thinking;
    Json calls = Json::array();
    const std::vector<AnswerPart> pieces = answers_.read(part.choice, part.tokens, part.last);
    int begun =
        answers_.calls(part.choice) - std::ranges::count(pieces, AnswerPart::Kind::call, &AnswerPart::kind);
    for (const auto& [kind, text] : pieces) {
      if (kind == AnswerPart::Kind::content) content += text;
      if (kind == AnswerPart::Kind::thinking) thinking += text;
      if (kind == AnswerPart::Kind::call) {
        calls.push_back({{"id", answers_.call_id(part.choice, begun++, "call_")},
                         {"type", "function"},
                         {"function", {{"name", text}, {"arguments", ""}}}});
      } else if (kind == AnswerPart::Kind::arguments) {
        if (calls.empty()) calls.push_back(Json::object());
        calls.back()["function"]["arguments"] = text;
      }
      if (streams() && !calls.empty()) calls.back()["index"] = begun - 1;
    }
    message["content"] = content.empty() && !(calls.empty() && thinking.empty()) ? Json() : Json(content);
    // Clients know it by either name.
    if (with_thinking_ && !thinking.empty()) message["reasoning"] = message["reasoning_content"] = thinking;
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
    item[streams() ? "delta" : "message"] = std::move(message);
    if (part.last && begun > 0 && !was_cut(part.choice.finish)) item["finish_reason"] = "tool_calls";
    if (logprobs_) item["logprobs"]["content"] = scores(part.tokens);
  }

  Json scores(const std::vector<client::Token>& tokens) const {
    Json all = Json::array();
    for (const client::Token& token : tokens) {
      Json entry = score(token.piece);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const client::Piece& piece : likeliest(token, alternatives_)) top.push_back(score(piece));
      all.push_back(std::move(entry));
    }
    return all;
  }

  Json score(const client::Piece& piece) const {
    Json entry = object_with_room(4);
    entry["token"] = spell(piece);
    entry["logprob"] = piece.logprob;
    entry["bytes"] = std::vector<uint8_t>(piece.bytes.begin(), piece.bytes.end());
    return entry;
  }

  bool logprobs_;
  int alternatives_;
  bool with_thinking_;
  ChatAnswers answers_;
};

}  // namespace

void openai_chat(Call& call, Fields& fields) {
  std::vector<client::Request> requests(1);
  client::Chat& chat = requests[0].prompt.chat.emplace(read_chat(fields));
  read_tool_choice(fields, chat);
  chat.separate_thinking = call.options->reasoning;
  if (const int budget = fields.integer("thinking_token_budget", -1).value_or(-1); budget >= 0) {
    if (!chat.separate_thinking)
      fields.refuse("thinking_token_budget", "needs a server with `reasoning: true`, or --reasoning-parser");
    chat.max_thinking_tokens = budget;
  }
  auto writer = std::make_unique<ChatWriter>(call, fields, requests[0]);
  read_openai_labels(fields);
  refuse_the_rest(fields);
  const Delivery delivery = writer->delivery();
  generate(call, std::move(requests), delivery, std::move(writer));
}

}  // namespace troupe::http
