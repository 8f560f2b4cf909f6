#include "cluster/http/routes/inputs.h"

#include <fmt/core.h>

#include <charconv>

#include "runtime/common/error.h"

namespace troupe::http {
namespace {

// Each prompt of a request gets a copy of these, so they are kept small.
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxAllowedTokens = 16384;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;

constexpr int kMaxChoices = 128;
constexpr size_t kMaxChatItems = 16384;  // messages, tools, or one message's parts or calls
constexpr size_t kMaxEchoBytes = 64 << 20;

std::vector<client::LogitBias> read_logit_bias(Fields& fields) {
  std::vector<client::LogitBias> biases;
  auto map = fields.object("logit_bias");
  if (!map) return biases;
  for (const auto& item : map->json().items()) {
    const std::string& key = item.key();
    client::TokenId token = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), token).ptr != key.data() + key.size() ||
        token < 0) {
      fields.refuse("logit_bias", fmt::format("has the key '{}', which is not a token id", excerpt(key)));
    }
    biases.push_back({token, static_cast<float>(map->number(key, -100, 100).value_or(0))});
  }
  return biases;
}

std::string read_content(Fields& message) {
  const Json* content = message.find("content");
  if (!content) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) message.refuse("content", "must be a string or a list of parts");
  std::string text;
  std::string_view separator;
  for (Fields& part : message.objects("content", kMaxChatItems)) {
    part.one_of("type", {"text"});
    const auto piece = part.text("text");
    if (!piece) part.refuse("text", "is needed");
    part.refuse_unknown();
    text += std::exchange(separator, "\n");
    text += *piece;
  }
  return text;
}

// On the wire a call's arguments are JSON text. Templates expect the object.
Json read_tool_call(Fields& call) {
  auto function = call.object("function");
  if (!function) call.refuse("function", "is needed");
  function->nonempty_text("name");
  Json result = call.json();
  const Json* arguments = function->find("arguments");
  if (arguments && !arguments->is_string()) return result;
  const std::string text = function->text("arguments").value_or("");
  try {
    result["function"]["arguments"] = text.empty() ? Json::object() : parse_json(text, "");
  } catch (const Error&) {
    function->refuse("arguments", "is not valid JSON");
  }
  return result;
}

// Keys that we don't know, such as `name`, are the template's to use.
Json read_message(Fields& message) {
  Json result = object_with_room(message.json().size() + 1);
  for (const auto& [key, value] : message.json().get_ref<const Json::object_t&>()) {
    // Templates ask whether a key is there, and clients send back the nulls of earlier replies.
    if (!value.is_null() && key != "tool_calls") result.get_ref<Json::object_t&>().emplace_back(key, value);
  }
  if (message.nonempty_text("role") == "developer") result["role"] = "system";
  result["content"] = read_content(message);
  message.unsupported("audio");
  message.unsupported("function_call");
  Json calls = Json::array();
  for (Fields& call : message.objects("tool_calls", kMaxChatItems)) calls.push_back(read_tool_call(call));
  if (!calls.empty()) result["tool_calls"] = std::move(calls);
  return result;
}

std::string read_tools(Fields& fields) {
  std::vector<Fields> tools = fields.objects("tools", kMaxChatItems);
  for (Fields& tool : tools) {
    tool.one_of("type", {"function"});
    auto function = tool.object("function");
    if (!function) tool.refuse("function", "is needed");
    function->nonempty_text("name");
    function->unsupported("strict", "false");
  }
  return tools.empty() ? "" : dump(*fields.find("tools"));
}

}  // namespace

client::Model read_model(Fields& fields) {
  return model_or_source(fields.text("model", kMaxNameBytes).value_or(""));
}

void read_penalties_and_stops(Fields& fields, client::Request& request) {
  client::Sampling& sampling = request.sampling;
  sampling.repetition_penalty = fields.positive("repetition_penalty", 100).value_or(1);
  sampling.frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(0);
  sampling.presence_penalty = fields.number("presence_penalty", -2, 2).value_or(0);
  sampling.seed = fields.seed("seed");
  request.stop = fields.texts("stop", kMaxStops, kMaxStopBytes);
  request.file_defaults = {.temperature = !fields.find("temperature"),
                           .top_k = !fields.find("top_k"),
                           .top_p = !fields.find("top_p"),
                           .min_p = true,
                           .repetition_penalty = !fields.find("repetition_penalty")};
}

void read_sampling(Fields& fields, client::Request& request) {
  read_penalties_and_stops(fields, request);
  client::Sampling& sampling = request.sampling;
  sampling.temperature = fields.number("temperature", 0, 100).value_or(1);
  sampling.top_k = std::max(0, fields.integer("top_k", -1).value_or(0));
  sampling.top_p = fields.positive("top_p", 1).value_or(1);
  sampling.min_p = fields.number("min_p", 0, 1).value_or(0);
  request.file_defaults.min_p = !fields.find("min_p");
  sampling.logit_bias = read_logit_bias(fields);
  request.n = fields.integer("n", 1, kMaxChoices).value_or(1);
  request.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(0);
  request.stop_token_ids = fields.token_ids("stop_token_ids", kMaxStopTokens);
  request.min_tokens = fields.integer("min_tokens", 0).value_or(0);
  request.bad_words = fields.texts("bad_words", kMaxBadWords, kMaxBadWordBytes);
  request.allowed_token_ids = fields.token_ids("allowed_token_ids", kMaxAllowedTokens);
  if (request.allowed_token_ids.empty() && fields.find("allowed_token_ids"))
    fields.refuse("allowed_token_ids", "can't be empty");
  request.ignore_eos = fields.flag("ignore_eos");
  request.include_stop = fields.flag("include_stop_str_in_output");
  request.skip_special_tokens = fields.boolean("skip_special_tokens").value_or(true);
  request.prompt.truncate = fields.integer("truncate_prompt_tokens", 1).value_or(0);

  fields.unsupported("best_of", std::to_string(request.n));

  fields.unsupported("use_beam_search", "false");
  fields.unsupported("early_stopping", "false");
  fields.unsupported("length_penalty", "1");
  fields.unsupported("spaces_between_special_tokens", "true");
}

void check_echo_size(const Fields& fields, std::string_view field, size_t bytes, int n) {
  if (bytes * n <= kMaxEchoBytes) return;
  fields.refuse(field,
                fmt::format("would repeat more than {} MiB of prompt in the reply", kMaxEchoBytes >> 20));
}

client::Chat read_chat(Fields& fields) {
  Json messages = Json::array();
  for (Fields& message : fields.objects("messages", kMaxChatItems)) messages.push_back(read_message(message));
  if (messages.empty()) fields.refuse("messages", "needs at least one message");

  client::Chat chat{.messages = dump(messages), .tools = read_tools(fields)};
  if (const auto variables = fields.object("chat_template_kwargs"))
    chat.template_kwargs = dump(variables->json());
  chat.continue_final_message = fields.flag("continue_final_message");
  chat.add_generation_prompt = fields.boolean("add_generation_prompt").value_or(!chat.continue_final_message);
  if (chat.continue_final_message && chat.add_generation_prompt) {
    fields.refuse("continue_final_message", "can't be true together with add_generation_prompt");
  }
  return chat;
}

}  // namespace troupe::http
