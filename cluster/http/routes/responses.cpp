// OpenAI's Responses API, as a translation to and from a chat. It keeps no state.

#include <fmt/core.h>

#include "cluster/http/route.h"
#include "cluster/http/routes/block_writer.h"
#include "cluster/http/routes/constraints.h"
#include "cluster/http/routes/inputs.h"

namespace troupe::http {
namespace {

ErrorReply responses_error(const Problem& problem) {
  const std::string& field = problem.field;
  return openai_error({problem.status, problem.what(),
                       field == "messages"     ? "input"
                       : field == "max_tokens" ? "max_output_tokens"
                                               : field});
}

std::string text_of_parts(Fields& item, const char* name) {
  return joined_text(item, name, [](Fields& part) {
    part.one_of("type", {"input_text", "output_text", "reasoning_text", "summary_text"});
    part.find("annotations");  // these two come back with an earlier answer
    part.find("logprobs");
  });
}

void add_input_item(Fields& item, Json& messages) {
  const std::string type =
      item.one_of("type", {"message", "function_call", "function_call_output", "reasoning"})
          .value_or("message");
  if (type == "reasoning") {
    const std::string summary = text_of_parts(item, "summary"), content = text_of_parts(item, "content");
    item.unsupported("encrypted_content", R"("")");
    messages.push_back({{"role", "assistant"}, {"reasoning_content", content.empty() ? summary : content}});
  } else if (type == "function_call_output") {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", item.nonempty_text("call_id")},
                        {"content", text_of_parts(item, "output")}});
  } else {
    const bool is_call = type == "function_call";
    const std::string role = is_call ? "assistant" : item.nonempty_text("role");
    // An answer's thinking, text and calls are items of their own here, and one message to a template.
    const bool joins = role == "assistant" && !messages.empty() && messages.back()["role"] == role &&
                       (is_call || !messages.back().contains("content"));
    if (!joins) messages.push_back({{"role", role}});
    if (is_call) {
      const Json function = {{"name", item.nonempty_text("name")}, {"arguments", read_arguments(item)}};
      messages.back()["tool_calls"].push_back(
          {{"id", item.nonempty_text("call_id")}, {"type", "function"}, {"function", function}});
    } else {
      messages.back()["content"] = text_of_parts(item, "content");
    }
  }
  for (const char* label : {"id", "status", "phase"}) item.text(label);
  // What the SDK adds to the items that it has parsed.
  item.find("parsed_arguments");
  item.refuse_unknown();
}

Json responses_as_chat(Fields& fields) {
  Json messages = Json::array(), tools = Json::array(), chat = object_with_room(8);
  if (const auto instructions = fields.text("instructions"))
    messages.push_back({{"role", "system"}, {"content", *instructions}});
  const Json* input = fields.find("input");
  if (!input || input->empty()) fields.refuse("input", "is needed");
  if (input->is_string()) {
    messages.push_back({{"role", "user"}, {"content", *input}});
  } else {
    for (Fields& item : fields.objects("input", kMaxChatItems)) add_input_item(item, messages);
  }
  for (Fields& tool : fields.objects("tools", kMaxChatItems)) {
    if (const std::string type = tool.nonempty_text("type"); type != "function")
      tool.refuse("type", fmt::format("'{}' is not supported; this server hosts no tools, so use function",
                                      excerpt(type)));
    tools.push_back(function_tool(tool, "parameters"));
  }
  chat["messages"] = std::move(messages);
  chat["tools"] = std::move(tools);
  for (const char* same : {"tool_choice", "parallel_tool_calls", "chat_template_kwargs", "enable_thinking"}) {
    if (const Json* value = fields.find(same)) chat[same] = *value;
  }
  if (const Json* choice = fields.find("tool_choice"); choice && choice->is_object()) {
    Fields named(*choice, "tool_choice");
    named.one_of("type", {"function"});
    chat["tool_choice"] = {{"type", "function"}, {"function", {{"name", named.nonempty_text("name")}}}};
    named.refuse_unknown();
  }
  if (auto reasoning = fields.object("reasoning")) {
    if (const auto effort = reasoning->text("effort")) chat["reasoning_effort"] = *effort;
    reasoning->one_of("summary", {"auto"});  // which may be none; all of the thinking is given
    reasoning->refuse_unknown();
  }
  return chat;
}

class ResponsesWriter final : public BlockWriter {
 public:
  ResponsesWriter(const Call& call, const client::Request& request, const Json& asked, bool streams)
      : BlockWriter(call, request, streams, "call_") {
    const Json defaults = {{"instructions", nullptr},
                           {"max_output_tokens", nullptr},
                           {"metadata", Json::object()},
                           {"parallel_tool_calls", true},
                           {"reasoning", nullptr},
                           {"temperature", nullptr},
                           {"text", {{"format", {{"type", "text"}}}}},
                           {"tool_choice", "auto"},
                           {"tools", Json::array()},
                           {"top_p", nullptr}};
    head_ = {
        {"id", "resp_" + id_}, {"object", "response"}, {"created_at", std::time(nullptr)}, {"model", model_},
        {"store", false},      {"error", nullptr},     {"incomplete_details", nullptr}};
    for (const auto& setting : defaults.items()) {
      const auto given = asked.find(setting.key());
      head_[setting.key()] = given == asked.end() || given->is_null() ? setting.value() : *given;
    }
  }

 private:
  using Kind = AnswerPart::Kind;

  void send(Call& call, const std::string& type, Json event) {
    event["type"] = "response." + type;
    event["sequence_number"] = sequence_++;
    call.send_event(dump(event), "response." + type);
  }

  // About the last block.
  void send_about(Call& call, const Block& block, const std::string& type, Json event) {
    event["item_id"] = item_id(block);
    event["output_index"] = blocks_.size() - 1;
    if (block.kind != Kind::call) event["content_index"] = 0;
    if (block.kind == Kind::content && type.starts_with(stem(block))) event["logprobs"] = Json::array();
    send(call, type, std::move(event));
  }

  static std::string stem(const Block& block) {
    return block.kind == Kind::call       ? "function_call_arguments"
           : block.kind == Kind::thinking ? "reasoning_text"
                                          : "output_text";
  }

  std::string item_id(const Block& block) const {
    return fmt::format("{}_{}_{}",
                       block.kind == Kind::call       ? "fc"
                       : block.kind == Kind::thinking ? "rs"
                                                      : "msg",
                       id_, &block - blocks_.data());
  }

  static Json part(const Block& block) {
    Json result = {{"type", stem(block)}, {"text", block.text}};
    if (block.kind == Kind::content) result["annotations"] = Json::array();
    return result;
  }

  Json item(const Block& block, bool done) const {
    const bool cut = cut_ && &block == &blocks_.back();
    Json result = {{"id", item_id(block)},
                   {"status", !done ? "in_progress"
                              : cut ? "incomplete"
                                    : "completed"}};
    if (block.kind == Kind::call) {
      result.update({{"type", "function_call"},
                     {"call_id", block.call_id},
                     {"name", block.name},
                     {"arguments", block.text}});
      return result;
    }
    result.update(block.kind == Kind::thinking ? Json{{"type", "reasoning"}, {"summary", Json::array()}}
                                               : Json{{"type", "message"}, {"role", "assistant"}});
    result["content"] = done ? Json::array({part(block)}) : Json::array();
    return result;
  }

  void begin(Call& call, const Choice&) override {
    Json response = head_;
    response.update({{"status", "in_progress"}, {"output", Json::array()}, {"usage", nullptr}});
    for (const char* type : {"created", "in_progress"}) send(call, type, {{"response", response}});
  }

  void open_block(Call& call, const Block& block) override {
    send(call, "output_item.added", {{"output_index", blocks_.size() - 1}, {"item", item(block, false)}});
    if (block.kind != Kind::call) send_about(call, block, "content_part.added", {{"part", part(block)}});
  }

  void extend_block(Call& call, const Block& block, const std::string& text) override {
    send_about(call, block, stem(block) + ".delta", {{"delta", text}});
  }

  void close_block(Call& call, const Block& block) override {
    if (block.kind == Kind::call) {
      send_about(call, block, stem(block) + ".done", {{"name", block.name}, {"arguments", block.text}});
    } else {
      send_about(call, block, stem(block) + ".done", {{"text", block.text}});
      send_about(call, block, "content_part.done", {{"part", part(block)}});
    }
    send(call, "output_item.done", {{"output_index", blocks_.size() - 1}, {"item", item(block, true)}});
  }

  void end(Call& call, const Choice& choice) override {
    send(call, cut_ ? "incomplete" : "completed", {{"response", whole(choice)}});
  }

  Json whole(const Choice& choice) const override {
    Json response = head_;
    response["status"] = cut_ ? "incomplete" : "completed";
    if (choice.finish.reason == client::FinishReason::length)
      response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    const client::Finish& finish = choice.finish;
    response["usage"] = {
        {"input_tokens", finish.prompt_tokens},
        {"input_tokens_details", {{"cached_tokens", finish.cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", finish.generated_tokens},
        {"output_tokens_details", {{"reasoning_tokens", answers_.thinking_tokens(choice)}}},
        {"total_tokens", finish.prompt_tokens + finish.generated_tokens}};
    Json& output = response["output"] = Json::array();
    for (const Block& block : blocks_) output.push_back(item(block, true));
    return response;
  }

  Json head_;
  int sequence_ = 0;
};

void create_response(Call& call, Fields& fields) {
  for (const char* stateful : {"previous_response_id", "conversation", "prompt"}) {
    if (fields.find(stateful))
      fields.refuse(stateful,
                    "is not supported: this server keeps no state, so send the whole conversation as input");
  }
  client::Request request{.model = read_model(fields)};
  request.prompt.chat = read_translated_chat(responses_as_chat(fields));
  if (auto text = fields.object("text")) {
    read_format(*text, "format", request);
    text->unsupported("verbosity", R"("medium")");
    text->refuse_unknown();
  }
  read_sampling(fields, request);
  fields.unsupported("n", "1");
  request.max_tokens = fields.integer("max_output_tokens", 1);
  request.file_defaults.max_tokens = !request.max_tokens;
  read_user_and_salt(fields, request);
  read_request_id(call, fields, request);
  for (const std::string& extra : fields.texts("include", kMaxChatItems, kMaxNameBytes)) {
    // Clients ask for this so that they can send the thinking back, which they get in plain text.
    if (extra != "reasoning.encrypted_content")
      fields.refuse("include", fmt::format("'{}' is not supported", excerpt(extra)));
  }
  if (auto options = fields.object("stream_options")) {
    options->unsupported("include_obfuscation", "false");
    options->refuse_unknown();
  }
  fields.unsupported("background", "false");
  fields.unsupported("truncation", R"("disabled")");
  fields.unsupported("top_logprobs", "0");
  read_openai_labels(fields);
  const bool streams = fields.flag("stream");
  refuse_the_rest(fields);
  auto writer = std::make_unique<ResponsesWriter>(call, request, fields.json(), streams);
  call.error_event = "error";
  generate(call, {std::move(request)}, streams ? Delivery::events : Delivery::whole, std::move(writer));
}

}  // namespace

std::vector<Route> responses_routes() {
  return {{"POST", "/v1/responses", Access::metered, create_response, responses_error}};
}

}  // namespace troupe::http
