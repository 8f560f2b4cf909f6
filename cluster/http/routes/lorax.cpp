#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/constraints.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

ErrorReply lorax_error(const Problem& problem) {
  static const std::map<std::string, std::string> kOwnNames = {{"model", "adapter_id"},
                                                               {"blend", "merged_adapters"},
                                                               {"prompt", "inputs"},
                                                               {"max_tokens", "max_new_tokens"}};
  static const std::map<int, std::pair<int, const char*>> kKinds = {
      {400, {422, "validation"}}, {401, {401, "unauthorized"}}, {403, {403, "forbidden"}},
      {404, {404, "not_found"}},  {429, {429, "overloaded"}},   {500, {424, "generation"}},
      {503, {503, "unavailable"}}};
  const auto own_name = kOwnNames.find(problem.field);
  const auto known = kKinds.find(problem.status);
  const auto [status, type] = known == kKinds.end() ? std::pair{problem.status, "validation"} : known->second;
  return {status,
          {{"error", naming_field(own_name == kOwnNames.end() ? problem.field : own_name->second, problem)},
           {"error_type", type}}};
}

client::Blend read_merged_adapters(Fields& merged, const std::string& source) {
  const std::vector<std::string> ids = merged.texts("ids", kMaxBlendedAdapters, kMaxNameBytes);
  const Json* weights = merged.list("weights", kMaxBlendedAdapters);
  if (ids.empty()) merged.refuse("ids", "needs at least one adapter");
  if (!weights || weights->size() != ids.size() || !std::ranges::all_of(*weights, &Json::is_number)) {
    merged.refuse("weights", "must have one number for each of ids");
  }
  client::Blend blend{
      .method =
          merged.one_of("merge_strategy", {"linear", "ties", "dare_linear", "dare_ties"}).value_or("linear"),
      .density = static_cast<float>(merged.number("density", 0, 1).value_or(1)),
      .majority_sign = merged.one_of("majority_sign_method", {"total", "frequency"}).value_or("total")};
  // The client insists on a density, which means nothing to a linear blend.
  if (blend.method == "linear") blend.density = 1;
  for (size_t i = 0; i < ids.size(); ++i) {
    blend.parts.push_back({locate_adapter(ids[i], source), (*weights)[i].get<float>()});
  }
  merged.refuse_unknown();
  return blend;
}

void read_lorax_adapter(Fields& parameters, client::Request& request) {
  const std::string source = read_adapter_source(parameters);
  request.model = locate_adapter(parameters.text("adapter_id", kMaxNameBytes).value_or(""), source);
  if (auto merged = parameters.object("merged_adapters")) {
    if (!request.model.name.empty())
      parameters.refuse("merged_adapters", "can't be given together with adapter_id");
    request.blend = read_merged_adapters(*merged, source);
  }
}

// LoRAX is greedy unless asked to sample, or given a setting that only matters when sampling.
bool read_lorax_sampling(Fields& parameters, client::Request& request) {
  read_penalties_and_stops(parameters, request);
  client::Sampling& sampling = request.sampling;
  sampling.temperature = parameters.number("temperature", 0, 100).value_or(1);
  sampling.top_k = parameters.integer("top_k", 0).value_or(0);
  sampling.top_p = parameters.positive("top_p", 1).value_or(1);
  const bool asked = parameters.flag("do_sample");
  if (!asked && sampling.temperature == 1 && sampling.top_k == 0 && sampling.top_p == 1)
    sampling.temperature = 0;
  request.file_defaults.temperature = false;  // it would decide whether to sample
  request.file_defaults.max_tokens = !request.max_tokens;
  return sampling.temperature > 0;
}

Json lorax_piece(const client::Piece& piece) {
  return {{"id", piece.id}, {"text", piece.text}, {"logprob", piece.logprob}};
}

// Joined, the texts of the ordinary tokens are the answer.
Json lorax_token(const client::Token& token) {
  Json result = lorax_piece(token.piece);
  if (!token.piece.special) result["text"] = token.delta;
  result["special"] = token.piece.special;
  for (const client::Piece& piece : token.top) result["alternative_tokens"].push_back(lorax_piece(piece));
  return result;
}

struct LoraxWriter final : Writer {
  void stream(Call& call, const Choice& choice, const client::Update& update) override {
    for (const client::Token& token : update.tokens)
      send_token(call, choice, token, update.finish && &token == &update.tokens.back());
    // An abort brings no token, but LoRAX's clients need one in the event that ends the answer.
    if (update.finish && update.tokens.empty()) send_token(call, choice, {.piece = {.special = true}}, true);
  }

  void send_token(Call& call, const Choice& choice, const client::Token& token, bool last) const {
    call.send_event(dump({{"token", lorax_token(token)},
                          {"generated_text", last ? Json(prefix + choice.text) : Json()},
                          {"details", last && with_details ? summary(choice) : Json()}}));
  }

  void finish(Call& call, const std::vector<Choice>& choices) override {
    if (streams) return call.end_events();
    const Choice& choice = choices[0];
    Json reply = {{"generated_text", prefix + choice.text}};
    if (with_details) reply["details"] = details(choice);
    call.reply(in_list ? Json::array({std::move(reply)}) : std::move(reply));
  }

  Json summary(const Choice& choice) const {
    // LoRAX's client knows no word for an abort.
    constexpr const char* kReasons[] = {"length", "eos_token", "stop_sequence", "length"};
    return {{"finish_reason", kReasons[static_cast<int>(choice.finish.reason)]},
            {"prompt_tokens", choice.finish.prompt_tokens},
            {"generated_tokens", choice.finish.generated_tokens},
            {"seed", samples ? Json(choice.start.seed) : Json()}};
  }

  Json details(const Choice& choice) const {
    Json result = summary(choice);
    Json& prefill = result["prefill"] = Json::array();
    for (const client::Token& token : choice.prompt_tokens) prefill.push_back(lorax_piece(token.piece));
    if (!prefill.empty()) prefill[0]["logprob"] = nullptr;
    Json& tokens = result["tokens"] = Json::array();
    for (const client::Token& token : choice.tokens) tokens.push_back(lorax_token(token));
    return result;
  }

  bool streams = false;
  bool in_list = false;
  bool samples = false;
  bool with_details = false;
  std::string prefix;
};

void answer_lorax(Call& call, Fields& fields, bool streams, bool in_list) {
  const Json none = Json::object();
  Fields parameters = fields.object("parameters").value_or(Fields(none));
  client::Request request{.prompt = {.text = fields.nonempty_text("inputs")}, .include_stop = true};
  request.prompt.add_special_tokens = fields.boolean("add_special_tokens");
  request.prompt.truncate = parameters.integer("truncate", 1).value_or(0);
  request.max_tokens = parameters.integer("max_new_tokens", 1);
  request.ignore_eos = parameters.flag("ignore_eos_token");
  request.top_logprobs = parameters.integer("return_k_alternatives", 0, kMaxTopLogprobs).value_or(0);
  request.score_prompt = parameters.flag("decoder_input_details");
  if (streams && request.score_prompt)
    parameters.refuse("decoder_input_details", "is not available in a stream");
  read_lorax_adapter(parameters, request);
  read_format(parameters, "response_format", request);
  read_tgi_grammar(parameters, request);

  auto writer = std::make_unique<LoraxWriter>();
  writer->streams = streams;
  writer->in_list = in_list;
  writer->samples = read_lorax_sampling(parameters, request);
  writer->with_details = parameters.flag("details") || request.score_prompt;
  if (parameters.flag("return_full_text")) writer->prefix = request.prompt.text;

  parameters.unsupported("best_of", "1");
  refuse_the_rest(parameters);
  fields.unsupported("stream", streams ? "true" : "false");
  fields.refuse_unknown();
  generate(call, {std::move(request)}, streams ? Delivery::events : Delivery::padded, std::move(writer));
}

void lorax_root(Call& call, Fields& fields) { answer_lorax(call, fields, fields.flag("stream"), true); }
void lorax_generate(Call& call, Fields& fields) { answer_lorax(call, fields, false, false); }
void lorax_generate_stream(Call& call, Fields& fields) { answer_lorax(call, fields, true, false); }

// Until the server has started, every route answers 503.
void lorax_startup(Call& call, Fields&) { call.exchange().reply(200, "text/plain", ""); }

void lorax_info(Call& call, Fields&) {
  call.cluster().model_info({}, call.then<client::ModelInfo>([&call](client::ModelInfo& info) {
    call.reply({{"model_id", info.base},
                {"model_sha", nullptr},
                {"model_type", info.family},
                {"model_pipeline_tag", "text-generation"},
                {"max_best_of", 1},
                {"max_input_length", info.max_context - 1},
                {"max_total_tokens", info.max_context},
                {"version", TROUPE_VERSION}});
  }));
}

}  // namespace

std::vector<Route> lorax_routes() {
  return {{"POST", "/", Access::metered, lorax_root, lorax_error},
          {"POST", "/generate", Access::metered, lorax_generate, lorax_error},
          {"POST", "/generate_stream", Access::metered, lorax_generate_stream, lorax_error},
          {"GET", "/ping", Access::open, check_health, lorax_error},
          {"GET", "/startup", Access::open, lorax_startup, lorax_error},
          {"GET", "/info", Access::read, lorax_info, lorax_error}};
}

}  // namespace troupe::http
