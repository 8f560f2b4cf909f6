#include <fmt/core.h>

#include "cluster/http/routes/openai.h"
#include "cluster/http/routes/tool_calls.h"

namespace troupe::http {
namespace {

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(const Call& call, Fields& fields, client::Request& request)
      : OpenAiWriter(call, fields, request, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        logprobs_(fields.flag("logprobs")),
        several_calls_(fields.boolean("parallel_tool_calls").value_or(true)),
        call_prefix_(sha256_hex(fmt::format("{}{}", call.id(), call.began().time_since_epoch().count()))
                         .substr(0, 16)),
        answers_(request.n) {
    request.top_logprobs = fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
    if (request.top_logprobs > 0 && !logprobs_) fields.refuse("top_logprobs", "needs logprobs to be true");
    const auto older_name = fields.integer("max_tokens", 1);
    request.max_tokens = fields.integer("max_completion_tokens", 1);
    if (!request.max_tokens) request.max_tokens = older_name;
    request.file_defaults.max_tokens = !request.max_tokens;

    // Forcing a call would take constrained decoding.
    const Json* choice = fields.find("tool_choice");
    if (choice && *choice != "auto" && *choice != "none")
      fields.refuse("tool_choice", "must be auto or none");
    parses_calls_ = !request.prompt.chat->tools.empty() && (!choice || *choice == "auto");
  }

 private:
  struct Answer {
    ToolCallParser parser;
    int calls = 0;
  };

  void describe(const Part& part, Json& item) override {
    Json message = Json::object();
    if (part.first) message["role"] = "assistant";
    message["content"] = text_of(part.tokens);
    if (parses_calls_) extract_calls(part, message);

    item[streams() ? "delta" : "message"] = std::move(message);
    if (part.last && answers_[part.choice.index].calls > 0 &&
        part.choice.finish.reason != client::FinishReason::length) {
      item["finish_reason"] = "tool_calls";
    }
    if (logprobs_) item["logprobs"]["content"] = scores(part.tokens);
  }

  void extract_calls(const Part& part, Json& message) {
    Answer& answer = answers_[part.choice.index];
    const auto output = answer.parser.feed(message["content"].get_ref<const std::string&>(), part.last);
    message["content"] = output.content.empty() && !output.calls.empty() ? Json() : Json(output.content);
    for (const ToolCall& found : output.calls) {
      if (answer.calls > 0 && !several_calls_) break;
      Json call = {{"id", fmt::format("call_{}_{}_{}", call_prefix_, part.choice.index, answer.calls)},
                   {"type", "function"},
                   {"function", {{"name", found.name}, {"arguments", found.arguments}}}};
      if (streams()) call["index"] = answer.calls;
      message["tool_calls"].push_back(std::move(call));
      ++answer.calls;
    }
  }

  Json scores(const std::vector<client::Token>& tokens) const {
    Json all = Json::array();
    for (const client::Token& token : tokens) {
      Json entry = score(token.piece);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const client::Piece& piece : token.top) top.push_back(score(piece));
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
  bool several_calls_;
  bool parses_calls_;
  std::string call_prefix_;
  std::vector<Answer> answers_;
};

}  // namespace

void openai_chat(Call& call, Fields& fields) {
  std::vector<client::Request> requests(1);
  requests[0].prompt.chat = read_chat(fields);
  auto writer = std::make_unique<ChatWriter>(call, fields, requests[0]);
  fields.unsupported("echo", "false");
  fields.unsupported("store", "false");
  fields.unsupported("modalities", R"(["text"])");
  fields.one_of("service_tier", {"auto", "default"});
  // Labels and hints that can't change an answer.
  fields.object("metadata");
  fields.text("safety_identifier");
  fields.text("prompt_cache_key");
  fields.refuse_unknown();
  const Delivery delivery = writer->delivery();
  generate(call, std::move(requests), delivery, std::move(writer));
}

}  // namespace troupe::http
