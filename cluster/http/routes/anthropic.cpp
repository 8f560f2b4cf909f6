// Anthropic's Messages API, as a translation to and from a chat.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/block_writer.h"
#include "cluster/http/routes/constraints.h"
#include "cluster/http/routes/inputs.h"
#include "runtime/common/sha256.h"

namespace troupe::http {
namespace {

ErrorReply anthropic_error(const Problem& problem) {
  static const std::map<int, const char*> kTypes = {{401, "authentication_error"}, {403, "permission_error"},
                                                    {404, "not_found_error"},      {413, "request_too_large"},
                                                    {429, "rate_limit_error"},     {500, "api_error"},
                                                    {503, "overloaded_error"}};
  const auto type = kTypes.find(problem.status);
  Json error = {
      {"type", type == kTypes.end() ? "invalid_request_error" : type->second},
      {"message", naming_field(problem.field == "stop" ? "stop_sequences" : problem.field, problem)}};
  // On this code the SDK's tool runner goes on without a thread.
  if (problem.field == "thread") error["details"] = {{"error_code", "thread_unsupported_request"}};
  return {problem.status, {{"type", "error"}, {"error", error}}};
}

// Prefixes are cached without being asked for.
void read_block_labels(Fields& block) {
  block.object("cache_control");
  block.unsupported("citations", "[]");
  block.find("parsed_output");  // what the SDK adds to a block that it has parsed
}

std::string text_of_blocks(Fields& holder, const char* name) {
  return joined_text(holder, name, [](Fields& block) {
    block.one_of("type", {"text"});
    read_block_labels(block);
  });
}

// Tools' results are messages of their own to a template.
void add_anthropic_message(Fields& message, Json& messages) {
  const auto role = message.one_of("role", {"user", "assistant", "system"});
  if (!role) message.refuse("role", "is needed");
  const Json* content = message.find("content");
  if (!content) message.refuse("content", "is needed");
  Json turn = object_with_room(4);
  turn["role"] = *role;
  const auto append = [&](const char* key, const std::string& text) {
    Json& all = turn[key];
    if (all.is_null()) return void(all = text);
    all.get_ref<std::string&>().append("\n").append(text);
  };
  if (content->is_string()) turn["content"] = *content;
  for (Fields& block :
       content->is_string() ? std::vector<Fields>() : message.objects("content", kMaxChatItems)) {
    const auto type = block.one_of("type", {"text", "thinking", "tool_use", "tool_result"});
    if (!type) block.refuse("type", "is needed");
    if (type == "text") append("content", block.text("text").value_or(""));
    if (type == "thinking") {
      append("reasoning_content", block.text("thinking").value_or(""));
      block.text("signature");
    } else if (type == "tool_use") {
      block.unsupported("caller", R"({"type": "direct"})");
      const auto input = block.object("input");
      const Json function = {{"name", block.nonempty_text("name")},
                             {"arguments", input ? input->json() : Json::object()}};
      turn["tool_calls"].push_back(
          {{"id", block.nonempty_text("id")}, {"type", "function"}, {"function", function}});
    } else if (type == "tool_result") {
      const std::string result = (block.flag("is_error") ? "Error: " : "") + text_of_blocks(block, "content");
      messages.push_back(
          {{"role", "tool"}, {"tool_call_id", block.nonempty_text("tool_use_id")}, {"content", result}});
    }
    read_block_labels(block);
    block.refuse_unknown();
  }
  if (turn.size() > 1 || content->empty()) messages.push_back(std::move(turn));
  message.refuse_unknown();
}

void translate_tool_choice(Fields& choice, Json& chat) {
  const auto type = choice.one_of("type", {"auto", "any", "tool", "none"});
  if (!type) choice.refuse("type", "is needed");
  chat["tool_choice"] =
      type == "tool" ? Json{{"type", "function"}, {"function", {{"name", choice.nonempty_text("name")}}}}
                     : Json(type == "any" ? "required" : *type);
  chat["parallel_tool_calls"] = !choice.flag("disable_parallel_tool_use");
  choice.refuse_unknown();
}

// What both routes take.
client::Request read_conversation(Fields& fields) {
  if (fields.find("thread"))
    fields.refuse("thread", "is not supported: this server keeps no state, so send all the messages");
  client::Request request{.model = read_model(fields)};
  Json messages = Json::array(), tools = Json::array(), chat = object_with_room(12);
  if (fields.find("system"))
    messages.push_back({{"role", "system"}, {"content", text_of_blocks(fields, "system")}});
  const size_t before = messages.size();
  for (Fields& message : fields.objects("messages", kMaxChatItems)) add_anthropic_message(message, messages);
  if (messages.size() == before) fields.refuse("messages", "needs at least one message");
  for (Fields& tool : fields.objects("tools", kMaxChatItems)) {
    if (const std::string type = tool.text("type").value_or("custom"); type != "custom")
      tool.refuse("type", fmt::format("'{}' is not supported; this server hosts no tools", excerpt(type)));
    tool.object("cache_control");
    tool.flag("eager_input_streaming");  // as we always do
    tools.push_back(function_tool(tool, "input_schema"));
  }
  chat["continue_final_message"] = messages.back()["role"] == "assistant";
  chat["messages"] = std::move(messages);
  chat["tools"] = std::move(tools);
  if (const Json* variables = fields.find("chat_template_kwargs")) chat["chat_template_kwargs"] = *variables;
  if (auto choice = fields.object("tool_choice")) translate_tool_choice(*choice, chat);

  std::optional<int> budget;
  if (auto thinking = fields.object("thinking")) {
    const auto type = thinking->one_of("type", {"enabled", "disabled", "adaptive"});
    if (!type) thinking->refuse("type", "is needed");
    if (type != "adaptive") chat["enable_thinking"] = type == "enabled";
    budget = thinking->integer("budget_tokens", 0);
    thinking->one_of("display", {"summarized"});
    thinking->refuse_unknown();
  }
  read_format(fields, "output_format", request);
  if (auto output = fields.object("output_config")) {
    read_format(*output, "format", request);
    if (const auto effort = output->text("effort")) chat["reasoning_effort"] = *effort;
    output->refuse_unknown();
  }
  request.prompt.chat.emplace(read_translated_chat(chat)).max_thinking_tokens = budget;
  return request;
}

class MessageWriter final : public BlockWriter {
 public:
  MessageWriter(const Call& call, const client::Request& request, bool streams)
      : BlockWriter(call, request, streams, "toolu_"), max_tokens_(request.max_tokens) {}

 private:
  using Kind = AnswerPart::Kind;

  static void send(Call& call, const char* type, Json event) {
    event["type"] = type;
    call.send_event(dump(event), type);
  }

  static Json content(const Block& block) {
    if (block.kind == Kind::content) return {{"type", "text"}, {"text", block.text}};
    // Nothing is checked when it comes back, so there is nothing to sign.
    if (block.kind == Kind::thinking)
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}};
    return {{"type", "tool_use"},
            {"id", block.call_id},
            {"name", block.name},
            {"input", block.text.empty() ? Json::object() : parse_json(block.text, "a call's arguments")}};
  }

  Json message(int input_tokens, int output_tokens) const {
    return {{"id", "msg_" + id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", {{"input_tokens", input_tokens}, {"output_tokens", output_tokens}}},
            {"content", Json::array()}};
  }

  Json ending(const Choice& choice) const {
    const bool matched = choice.finish.reason == client::FinishReason::stop_string;
    const char* limit =
        choice.finish.generated_tokens == max_tokens_ ? "max_tokens" : "model_context_window_exceeded";
    if (choice.finish.reason == client::FinishReason::aborted) limit = "pause_turn";
    const char* reason = cut_                         ? limit
                         : matched                    ? "stop_sequence"
                         : answers_.calls(choice) > 0 ? "tool_use"
                                                      : "end_turn";
    return {{"stop_reason", reason}, {"stop_sequence", matched ? Json(choice.finish.stop_string) : Json()}};
  }

  void begin(Call& call, const Choice& choice) override {
    send(call, "message_start", {{"message", message(std::ssize(choice.start.prompt_token_ids), 0)}});
  }

  void open_block(Call& call, const Block& block) override {
    send(call, "content_block_start", {{"index", blocks_.size() - 1}, {"content_block", content(block)}});
  }

  void extend_block(Call& call, const Block& block, const std::string& text) override {
    const Json delta = block.kind == Kind::content ? Json{{"type", "text_delta"}, {"text", text}}
                       : block.kind == Kind::thinking
                           ? Json{{"type", "thinking_delta"}, {"thinking", text}}
                           : Json{{"type", "input_json_delta"}, {"partial_json", text}};
    send(call, "content_block_delta", {{"index", blocks_.size() - 1}, {"delta", delta}});
  }

  void close_block(Call& call, const Block&) override {
    send(call, "content_block_stop", {{"index", blocks_.size() - 1}});
  }

  void end(Call& call, const Choice& choice) override {
    send(call, "message_delta",
         {{"delta", ending(choice)}, {"usage", {{"output_tokens", choice.finish.generated_tokens}}}});
    send(call, "message_stop", Json::object());
  }

  Json whole(const Choice& choice) const override {
    Json reply = message(choice.finish.prompt_tokens, choice.finish.generated_tokens);
    reply.update(ending(choice));
    for (const Block& block : blocks_) reply["content"].push_back(content(block));
    return reply;
  }

  std::optional<int> max_tokens_;
};

void create_message(Call& call, Fields& fields) {
  client::Request request = read_conversation(fields);
  read_sampling(fields, request);
  fields.unsupported("n", "1");
  if (fields.find("stop")) fields.refuse("stop", "is called stop_sequences here");
  request.stop = fields.texts("stop_sequences", kMaxStops, kMaxStopBytes);
  request.max_tokens = fields.integer("max_tokens", 1);
  if (!request.max_tokens) fields.refuse("max_tokens", "is needed");
  request.lower_max_tokens = true;  // clients must give one, and know nothing of this model
  read_user_and_salt(fields, request);
  if (auto metadata = fields.object("metadata")) {
    if (const auto user = metadata->text("user_id")) request.user = sha256_hex(*user);
  }
  fields.one_of("service_tier", {"auto", "standard_only"});
  const bool streams = fields.flag("stream");
  refuse_the_rest(fields);
  auto writer = std::make_unique<MessageWriter>(call, request, streams);
  call.error_event = "error";
  generate(call, {std::move(request)}, streams ? Delivery::events : Delivery::whole, std::move(writer));
}

void count_message_tokens(Call& call, Fields& fields) {
  client::Request request = read_conversation(fields);
  refuse_the_rest(fields);
  call.require_use(request.model.name, "model");
  call.traffic.reset();
  add_template_defaults(call, request.prompt);
  call.cluster().tokenize(std::move(request.model), std::move(request.prompt), false,
                          call.then<client::Tokenized>([&call](client::Tokenized& result) {
                            call.reply({{"input_tokens", result.token_ids.size()}});
                          }));
}

}  // namespace

std::vector<Route> anthropic_routes() {
  return {{"POST", "/v1/messages", Access::metered, create_message, anthropic_error},
          {"POST", "/v1/messages/count_tokens", Access::metered, count_message_tokens, anthropic_error}};
}

}  // namespace troupe::http
