// vLLM's /inference/v1/generate: token ids in, and token ids out.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/openai.h"

namespace troupe::http {
namespace {

// Room for tokens that tie with the last of the top k, and so stay too.
constexpr int kSpareAlternatives = 4;

class TokenWriter final : public Writer {
 public:
  TokenWriter(Call& call, Fields& fields, Fields& sampling, client::Request& request)
      : streams_(fields.flag("stream")),
        with_text_(fields.one_of("output_mode", {"tokens", "text"}) == "text"),
        with_prompt_(fields.flag("return_token_ids")),
        logprobs_(sampling.integer("logprobs", 0, kMaxTopLogprobs)),
        prompt_scores_(sampling, streams_),
        n_(request.n),
        head_{{"request_id", "generate-tokens-" + read_request_id(call, fields, request)},
              {"model", call.is_base(request.model.name) ? call.services->base : request.model.name},
              {"created", std::time(nullptr)},
              {"output_mode", with_text_ ? "text" : "tokens"}} {
    if (auto options = fields.object("stream_options")) {
      final_usage_ = options->flag("include_usage");
      options->unsupported("continuous_usage_stats", "false");
      options->refuse_unknown();
    }
    request.top_logprobs = logprobs_.value_or(0);
    prompt_scores_.ask(request);
    request.max_tokens = sampling.integer("max_tokens", prompt_scores_.wanted() ? 0 : 1);
    // As in vLLM, no file chooses a filter here, since the trainer must know what the tokens are drawn from.
    request.file_defaults = {.max_tokens = !request.max_tokens};
    if (call.options->logprobs_mode == "processed") ask_for_masks(call, request);
  }

  Delivery delivery() const { return streams_ ? Delivery::events : Delivery::whole; }

  void stream(Call& call, const Choice& choice, const client::Update& update) override {
    if (update.tokens.empty() && !update.finish) return;
    Json chunk = head_;
    if (std::exchange(with_prompt_, false)) chunk["prompt_token_ids"] = choice.start.prompt_token_ids;
    chunk["choices"].push_back(item(choice, update.tokens, update.finish.has_value()));
    call.send_event(dump(chunk));
  }

  void finish(Call& call, const std::vector<Choice>& choices) override {
    Json reply = head_;
    reply["system_fingerprint"] = choices[0].start.fingerprint;
    reply["usage"] = total_usage(choices, n_);
    if (streams_) {
      reply["choices"] = Json::array();
      if (final_usage_) call.send_event(dump(reply));
      call.send_event("[DONE]");
      return call.end_events();
    }
    if (with_prompt_) reply["prompt_token_ids"] = choices[0].start.prompt_token_ids;
    reply["prompt_logprobs"] =
        prompt_scores_.wanted() ? prompt_scores_.describe(choices[0].prompt_tokens) : Json();
    reply_with_choices(call, reply, choices,
                       [this](const Choice& choice) { return item(choice, choice.tokens, true); });
  }

 private:
  // The tokens that the filters have left are the alternatives that still have a probability.
  void ask_for_masks(Call& call, client::Request& request) {
    const client::Sampling& sampling = request.sampling;
    if (sampling.temperature == 0) return;
    with_masks_ = sampling.top_k > 0 && sampling.top_k <= kMaxTopLogprobs;
    if (with_masks_) {
      request.top_logprobs =
          std::clamp(sampling.top_k + kSpareAlternatives, request.top_logprobs, kMaxTopLogprobs);
    } else if (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0) {
      call.warn(fmt::format("sampling_mask is null, since it needs a top_k from 1 to {}", kMaxTopLogprobs));
    }
  }

  Json item(const Choice& choice, const std::vector<client::Token>& tokens, bool last) const {
    Json ids = Json::array(), scores = Json::array(), masks = Json::array();
    for (const client::Token& token : tokens) {
      ids.push_back(token.piece.id);
      if (logprobs_) scores.push_back(score_with_alternatives(token));
      if (with_masks_) masks.push_back(mask_of(token));
    }
    const bool matched = last && choice.finish.reason == client::FinishReason::stop_string;
    Json result = object_with_room(7);
    result["index"] = choice.index;
    result["finish_reason"] = last ? Json(reason_of(choice.finish)) : Json();
    result["stop_reason"] = matched ? Json(choice.finish.stop_string) : Json();
    result["token_ids"] = std::move(ids);
    result["logprobs"] = logprobs_ ? Json{{"content", std::move(scores)}} : Json();
    result["sampling_mask"] = with_masks_ ? std::move(masks) : Json();
    if (with_text_) result["text"] = text_of(tokens);
    return result;
  }

  // The drawn token comes first among them.
  Json score_with_alternatives(const client::Token& token) const {
    Json own = score(token, token.piece);
    Json top = Json::array({own});
    for (const client::Piece& piece : likeliest(token, *logprobs_)) {
      if (piece.id != token.piece.id) top.push_back(score(token, piece));
    }
    own["top_logprobs"] = std::move(top);
    return own;
  }

  Json score(const client::Token& token, const client::Piece& piece) const {
    if (with_text_) {
      return {{"token", piece.text},
              {"logprob", piece.logprob},
              {"bytes", std::vector<uint8_t>(piece.bytes.begin(), piece.bytes.end())}};
    }
    const auto place = std::ranges::find(token.top, piece.id, &client::Piece::id);
    return {{"token_id", piece.id},
            {"logprob", piece.logprob},
            {"rank", place == token.top.end() ? Json() : Json(place - token.top.begin() + 1)}};
  }

  static Json mask_of(const client::Token& token) {
    std::set<client::TokenId> kept{token.piece.id};
    for (const client::Piece& piece : token.top) {
      if (piece.logprob > kLeastLogprob) kept.insert(piece.id);
    }
    return kept;
  }

  const bool streams_;
  const bool with_text_;
  bool with_prompt_;
  const std::optional<int> logprobs_;
  const PromptScores prompt_scores_;
  const int n_;
  const Json head_;
  bool final_usage_ = false;
  bool with_masks_ = false;
};

void generate_tokens(Call& call, Fields& fields) {
  std::vector<client::Request> requests(1);
  client::Request& request = requests[0];
  request.model = read_model(fields);
  request.prompt.token_ids = fields.token_ids("token_ids", Fields::kAnySize);
  if (request.prompt.token_ids.empty()) fields.refuse("token_ids", "is needed, and can't be empty");
  std::optional<Fields> sampling = fields.object("sampling_params");
  if (!sampling) fields.refuse("sampling_params", "is needed");
  read_sampling(*sampling, request);
  request.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(request.priority);
  read_user_and_salt(fields, request);
  // These say how vLLM's own processes pass an answer on.
  for (const char* name : {"output_kind", "skip_clone", "flat_logprobs", "output_text_buffer_length"})
    sampling->find(name);
  if (sampling->boolean("detokenize") == false && !request.stop.empty())
    sampling->refuse("stop", "needs detokenize to be true");
  auto writer = std::make_unique<TokenWriter>(call, fields, *sampling, request);
  refuse_the_rest(*sampling);
  refuse_the_rest(fields);
  const Delivery delivery = writer->delivery();
  generate(call, std::move(requests), delivery, std::move(writer));
}

}  // namespace

std::vector<Route> token_routes() {
  return {{"POST", "/inference/v1/generate", Access::metered, generate_tokens, openai_error}};
}

}  // namespace troupe::http
