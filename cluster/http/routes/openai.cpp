#include "cluster/http/routes/openai.h"

#include <fmt/core.h>

#include "cluster/http/route.h"

#include "cluster/http/routes/constraints.h"

namespace troupe::http {
namespace {

constexpr size_t kMaxPredictionParts = 4096;

Json token_counts(int64_t prompt, int64_t completion) {
  return {
      {"prompt_tokens", prompt}, {"completion_tokens", completion}, {"total_tokens", prompt + completion}};
}

std::string read_prediction(Fields& fields) {
  std::optional<Fields> prediction = fields.object("prediction");
  if (!prediction) return {};
  prediction->one_of("type", {"content"});
  const Json* content = prediction->find("content");
  if (content == nullptr) prediction->refuse("content", "is needed");
  std::string text = content->is_array() ? "" : prediction->text("content").value_or("");
  for (Fields& part :
       content->is_array() ? prediction->objects("content", kMaxPredictionParts) : std::vector<Fields>()) {
    part.one_of("type", {"text"});
    const std::optional<std::string> own = part.text("text");
    if (!own) part.refuse("text", "is needed");
    text += *own;
    part.refuse_unknown();
  }
  prediction->refuse_unknown();
  return text;
}

Json model_card(const Call& call, const std::optional<client::Adapter>& adapter, int max_context) {
  const std::string& base = call.services->base;
  return {{"id", adapter ? adapter->name : base},
          {"object", "model"},
          {"created", adapter ? adapter->created : std::time(nullptr)},
          {"owned_by", "troupe"},
          {"root", adapter ? adapter->source : base},
          {"parent", adapter ? Json(base) : Json()},
          {"max_model_len", max_context}};
}

// The reply grows as text, which takes a tenth of the memory of a Json.
void list_models_after(Call& call, const std::shared_ptr<std::string>& text, int max_context,
                       const std::string& after) {
  call.cluster().list_adapters(
      {.after = after}, call.then<client::AdapterPage>([&call, text, max_context](client::AdapterPage& page) {
        constexpr size_t kCardBytes = 200;
        const size_t bytes = page.adapters.size() * kCardBytes;
        call.hold(bytes);
        call.run_sized(bytes, [&call, text, max_context, page = std::move(page)] {
          for (const client::Adapter& adapter : page.adapters) {
            if (adapter.traffic > 0) *text += ',' + dump(model_card(call, adapter, max_context));
          }
          if (!page.next.empty()) return list_models_after(call, text, max_context, page.next);
          call.reply_dumped(std::move(*text += "]}"));
        });
      }));
}

void list_models(Call& call, Fields&) {
  call.cluster().model_info({}, call.then<client::ModelInfo>([&call](client::ModelInfo& info) {
    Json card = model_card(call, std::nullopt, info.max_context);
    const auto text = std::make_shared<std::string>(R"({"object":"list","data":[)" + dump(card));
    for (const std::string& name : call.options->other_names) {
      card["id"] = name;
      *text += ',' + dump(card);
    }
    list_models_after(call, text, info.max_context, "");
  }));
}

void show_model(Call& call, Fields&) {
  const std::string& name = call.path.at("model");
  call.require_use(name, "model");
  call.cluster().model_info({name}, call.then<client::ModelInfo>([&call](client::ModelInfo& info) {
    if (info.adapter) info.adapter->name = call.path.at("model");  // which may name a version
    call.reply(model_card(call, info.adapter, info.max_context));
  }));
}

}  // namespace

ErrorReply openai_error(const Problem& problem) {
  static const std::map<int, const char*> kTypes = {
      {401, "AuthenticationError"},    {403, "PermissionDeniedError"}, {404, "NotFoundError"},
      {409, "ConflictError"},          {429, "RateLimitError"},        {500, "InternalServerError"},
      {503, "ServiceUnavailableError"}};
  const auto type = kTypes.find(problem.status);
  const Json error = {{"message", problem.what()},
                      {"type", type == kTypes.end() ? "BadRequestError" : type->second},
                      {"param", problem.field.empty() ? Json() : Json(problem.field)},
                      {"code", problem.status}};
  return {problem.status, {{"error", error}}};
}

std::vector<Route> openai_routes() {
  return {{"POST", "/v1/completions", Access::metered, openai_completions, openai_error},
          {"POST", "/v1/chat/completions", Access::metered, openai_chat, openai_error},
          {"GET", "/v1/models", Access::read, list_models, openai_error},
          {"GET", "/v1/models/{model}", Access::read, show_model, openai_error}};
}

Json total_usage(const std::vector<Choice>& choices, int n, bool predicted) {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  for (const Choice& choice : choices) {
    completion += choice.finish.generated_tokens;
    if (choice.index % n != 0) continue;  // a prompt counts once
    prompt += choice.finish.prompt_tokens;
    cached += choice.finish.cached_tokens;
  }
  Json usage = token_counts(prompt, completion);
  usage["prompt_tokens_details"]["cached_tokens"] = cached;
  if (!predicted) return usage;
  for (const auto& [name, count] :
       {std::pair("accepted_prediction_tokens", &client::Finish::accepted_prediction_tokens),
        {"rejected_prediction_tokens", &client::Finish::rejected_prediction_tokens}}) {
    int64_t sum = 0;
    for (const Choice& choice : choices) sum += choice.finish.*count;
    usage["completion_tokens_details"][name] = sum;
  }
  return usage;
}

std::string text_of(const std::vector<client::Token>& tokens) {
  std::string text;
  for (const client::Token& token : tokens) text += token.delta;
  return text;
}

OpenAiWriter::OpenAiWriter(const Call& call, Fields& fields, client::Request& request, const Names& names)
    : streams_(fields.flag("stream")),
      prompt_scores_(fields, streams_),
      with_token_ids_(fields.flag("return_token_ids")),
      spell_ids_(fields.flag("return_tokens_as_token_ids")),
      is_chat_(request.prompt.chat.has_value()) {
  request.model = read_model(fields);
  read_format(fields, "response_format", request);
  read_sampling(fields, request);
  n_ = request.n;
  request.prediction = read_prediction(fields);
  predicted_ = fields.find("prediction") != nullptr;
  request.prompt.add_special_tokens = fields.boolean("add_special_tokens");
  read_user_and_salt(fields, request);
  if (auto options = fields.object("stream_options")) {
    final_usage_ = options->flag("include_usage");
    running_usage_ = options->flag("continuous_usage_stats") && final_usage_;
    options->unsupported("include_obfuscation", "false");
    options->refuse_unknown();
  }
  head_ = {{"id", names.id_prefix + read_request_id(call, fields, request)},
           {"object", streams_ ? names.chunk : names.whole},
           {"created", std::time(nullptr)},
           {"model", request.model.name.empty() ? call.services->base : request.model.name}};
}

void OpenAiWriter::stream(Call& call, const Choice& choice, const client::Update& update) {
  // An event before the first token would pass for that token in clients that time it.
  if (update.tokens.empty() && update.prompt.empty() && !update.finish) return;
  // OpenAI's client gathers a chat's choices in the order in which they first appear, whatever their index.
  for (auto index = static_cast<int>(streamed_tokens_.size()); is_chat_ && index < choice.index; ++index)
    send_chunk(call, {.index = index, .start = choice.start}, {});
  send_chunk(call, choice, update);
}

void OpenAiWriter::send_chunk(Call& call, const Choice& choice, const client::Update& update) {
  const auto [sent, first] = streamed_tokens_.try_emplace(choice.index, 0);
  sent->second += static_cast<int>(update.tokens.size());
  // All of a reply's chunks begin alike, and there is one for each token.
  if (chunk_start_.empty()) {
    chunk_start_ = dump(envelope(choice));
    chunk_start_.resize(chunk_start_.size() - std::string_view("]}").size());
  }
  std::string event = chunk_start_;
  event += dump(item({choice, first, update.finish.has_value(), update.prompt, update.tokens}));
  event += ']';
  if (first && with_token_ids_ && is_chat_)
    event += R"(,"prompt_token_ids":)" + dump(choice.start.prompt_token_ids);
  if (running_usage_)
    event += R"(,"usage":)" + dump(token_counts(std::ssize(choice.start.prompt_token_ids), sent->second));
  event += '}';
  call.send_event(event);
}

void OpenAiWriter::finish(Call& call, const std::vector<Choice>& choices) {
  Json reply = envelope(choices[0]);
  reply["usage"] = total_usage(choices, n_, predicted_);
  if (streams_) {
    if (final_usage_) call.send_event(dump(reply));
    call.send_event("[DONE]");
    return call.end_events();
  }
  if (with_token_ids_ && is_chat_) reply["prompt_token_ids"] = choices[0].start.prompt_token_ids;
  if (prompt_scores_.wanted() && is_chat_)
    reply["prompt_logprobs"] = prompt_scores_.describe(choices[0].prompt_tokens);
  reply.erase("choices");
  reply_with_choices(call, reply, choices, [this](const Choice& choice) {
    return item({choice, true, true, choice.prompt_tokens, choice.tokens});
  });
}

std::string OpenAiWriter::spell(const client::Piece& piece) const {
  return spell_ids_ ? fmt::format("token_id:{}", piece.id) : piece.text;
}

Json OpenAiWriter::item(const Part& part) {
  const client::Finish& finish = part.choice.finish;
  Json result = object_with_room(9);
  result["index"] = part.choice.index;
  result["logprobs"] = nullptr;
  result["finish_reason"] = nullptr;
  if (part.last) {
    result["finish_reason"] = reason_of(finish);
    result["stop_reason"] =
        finish.reason == client::FinishReason::stop_string ? Json(finish.stop_string) : Json();
  }
  describe(part, result);
  if (prompt_scores_.wanted() && !is_chat_) result["prompt_logprobs"] = prompt_scores_.describe(part.prompt);
  if (!with_token_ids_) return result;
  Json& ids = result["token_ids"] = Json::array();
  for (const client::Token& token : part.tokens) ids.push_back(token.piece.id);
  if (part.first && !is_chat_) result["prompt_token_ids"] = part.choice.start.prompt_token_ids;
  return result;
}

Json OpenAiWriter::envelope(const Choice& choice) const {
  Json result = object_with_room(8);
  result.update(head_);
  result["system_fingerprint"] = choice.start.fingerprint;
  result["choices"] = Json::array();
  return result;
}

}  // namespace troupe::http
