#include "cluster/http/routes/openai.h"

namespace troupe::http {
namespace {

// Trainers send `true`, which vLLM reads as 1.
std::optional<int> read_logprobs(Fields& fields) {
  if (const Json* given = fields.find("logprobs"); given && given->is_boolean())
    return given->get<bool>() ? 1 : 0;
  return fields.integer("logprobs", 0, kMaxTopLogprobs);
}

class CompletionWriter final : public OpenAiWriter {
 public:
  CompletionWriter(const Call& call, Fields& fields, client::Request& request)
      : OpenAiWriter(call, fields, request, {"cmpl-", "text_completion", "text_completion"}),
        echo_(fields.flag("echo")),
        logprobs_(read_logprobs(fields)) {
    request.top_logprobs = logprobs_.value_or(0);
    // An explicit null asks for the rest of the context.
    request.file_defaults.max_tokens = !fields.json().contains("max_tokens");
    request.max_tokens = request.file_defaults.max_tokens
                             ? 16
                             : fields.integer("max_tokens", echo_ || prompt_scores().wanted() ? 0 : 1);
    if (const auto newer_name = fields.integer("max_completion_tokens", 1)) {
      request.max_tokens = newer_name;
      request.file_defaults.max_tokens = false;
    }
  }

  // Text is echoed as it came. Token ids and a truncated text come back with the prompt's scores.
  void prepare_echoes(const Fields& fields, std::vector<client::Request>& requests) {
    size_t bytes = 0;
    for (client::Request& request : requests) {
      const bool verbatim = echo_ && request.prompt.token_ids.empty() && request.prompt.truncate == 0;
      request.score_prompt = echo_ && (logprobs_ || !verbatim || request.max_tokens == 0);
      prompt_scores().ask(request);
      echoes_.push_back(verbatim ? std::optional(request.prompt.text) : std::nullopt);
      if (verbatim) bytes += request.prompt.text.size();
    }
    check_echo_size(fields, "echo", bytes, requests[0].n);
  }

 private:
  void describe(const Part& part, Json& item) override {
    const auto& verbatim = echoes_[part.choice.prompt];
    std::string echo;
    if (verbatim && part.first) echo = *verbatim;
    if (echo_ && !verbatim) echo = text_of(part.prompt);
    item["text"] = echo + text_of(part.tokens);
    if (logprobs_) item["logprobs"] = scores(part);
  }

  Json scores(const Part& part) {
    Json tokens = Json::array();
    Json logprobs = Json::array();
    Json tops = Json::array();
    Json offsets = Json::array();
    int64_t& offset = offsets_[part.choice.index];
    for (const auto* list : {&part.prompt, &part.tokens}) {
      if (list == &part.prompt && !echo_) continue;
      for (const client::Token& token : *list) {
        const bool scored = &token != part.prompt.data();
        tokens.push_back(spell(token.piece));
        logprobs.push_back(scored ? Json(token.piece.logprob) : Json());
        tops.push_back(scored ? alternatives(token) : Json());
        offsets.push_back(offset);
        offset += std::ranges::count_if(token.delta, [](char byte) { return (byte & 0xC0) != 0x80; });
      }
    }
    return {{"tokens", std::move(tokens)},
            {"token_logprobs", std::move(logprobs)},
            {"top_logprobs", std::move(tops)},
            {"text_offset", std::move(offsets)}};
  }

  Json alternatives(const client::Token& token) const {
    Json top = object_with_room(token.top.size() + 1);
    for (const client::Piece& piece : likeliest(token, *logprobs_)) top.emplace(spell(piece), piece.logprob);
    top.emplace(spell(token.piece), token.piece.logprob);
    return top;
  }

  bool echo_;
  std::optional<int> logprobs_;
  std::vector<std::optional<std::string>> echoes_;  // by prompt
  std::map<int, int64_t> offsets_;                  // by choice, in characters
};

}  // namespace

void openai_completions(Call& call, Fields& fields) {
  client::Request shared;
  auto writer = std::make_unique<CompletionWriter>(call, fields, shared);
  std::vector<client::Request> requests = one_for_each_prompt(fields, "prompt", shared);
  writer->prepare_echoes(fields, requests);
  refuse_the_rest(fields);
  const Delivery delivery = writer->delivery();
  generate(call, std::move(requests), delivery, std::move(writer));
}

}  // namespace troupe::http
