#include <fmt/core.h>

#include "cluster/http/routes/inputs.h"
#include "runtime/common/error.h"

namespace troupe::http {
namespace {

Json read_tool_call(Fields& call) {
  auto function = call.object("function");
  if (!function) call.refuse("function", "is needed");
  function->nonempty_text("name");
  Json result = call.json();
  result["function"]["arguments"] = read_arguments(*function);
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
  result["content"] = joined_text(message, "content", [](Fields& part) { part.one_of("type", {"text"}); });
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
    function->flag("strict");
    if (tool.flag("strict") && !function->flag("strict")) tool.refuse("strict", "belongs inside function");
  }
  return tools.empty() ? "" : dump(*fields.find("tools"));
}

// As in vLLM, an effort also switches thinking on or off, for the templates that know only that.
Json read_template_variables(Fields& fields) {
  const auto given = fields.object("chat_template_kwargs");
  Json variables = given ? given->json() : Json::object();
  // vLLM and LoRAX hand these to the template.
  for (const char* name : {"documents", "guideline"}) {
    if (const Json* value = fields.find(name)) variables.emplace(name, Json(*value));
  }
  const auto effort =
      fields.one_of("reasoning_effort", {"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  if (const auto enabled = fields.boolean("enable_thinking"))
    variables.emplace("enable_thinking", Json(*enabled));
  if (effort) {
    variables.emplace("reasoning_effort", Json(*effort));
    variables.emplace("enable_thinking", Json(effort != "none"));
  }
  return variables;
}

}  // namespace

std::string joined_text(Fields& holder, const char* name, void (*read_rest)(Fields& part)) {
  const Json* content = holder.find(name);
  if (!content) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) holder.refuse(name, "must be a string or a list of parts");

  std::string text;
  std::string_view separator;
  for (Fields& part : holder.objects(name, kMaxChatItems)) {
    read_rest(part);
    const auto piece = part.text("text");
    if (!piece) part.refuse("text", "is needed");
    part.find("cache_control");
    part.refuse_unknown();
    text += std::exchange(separator, "\n");
    text += *piece;
  }
  return text;
}

Json read_arguments(Fields& function) {
  const Json* arguments = function.find("arguments");
  if (arguments && !arguments->is_string()) return *arguments;
  const std::string text = function.text("arguments").value_or("");
  try {
    return text.empty() ? Json::object() : parse_json(text, "");
  } catch (const Error&) {
    function.refuse("arguments", "is not valid JSON");
  }
}

Json function_tool(Fields& tool, const char* schema_name) {
  Json function = {{"name", tool.nonempty_text("name")}};
  if (const auto description = tool.text("description")) function["description"] = *description;
  if (const auto schema = tool.object(schema_name)) function["parameters"] = schema->json();
  if (tool.flag("strict")) function["strict"] = true;
  tool.refuse_unknown();
  return {{"type", "function"}, {"function", std::move(function)}};
}

client::Chat read_chat(Fields& fields) {
  Json messages = Json::array();
  for (Fields& message : fields.objects("messages", kMaxChatItems)) messages.push_back(read_message(message));
  if (messages.empty()) fields.refuse("messages", "needs at least one message");

  client::Chat chat{.messages = dump(messages), .tools = read_tools(fields)};
  if (const Json variables = read_template_variables(fields); !variables.empty())
    chat.template_kwargs = dump(variables);
  chat.continue_final_message = fields.flag("continue_final_message");
  chat.add_generation_prompt = fields.boolean("add_generation_prompt").value_or(!chat.continue_final_message);
  if (chat.continue_final_message && chat.add_generation_prompt) {
    fields.refuse("continue_final_message", "can't be true together with add_generation_prompt");
  }
  return chat;
}

void read_tool_choice(Fields& fields, client::Chat& chat) {
  chat.parallel_calls = fields.boolean("parallel_tool_calls").value_or(true);
  chat.tool_choice = client::ToolChoice::required;
  if (const Json* given = fields.find("tool_choice"); given && !given->is_string()) {
    Fields choice(*given, "tool_choice");
    choice.one_of("type", {"function"});
    auto function = choice.object("function");
    if (!function) choice.refuse("function", "is needed");
    chat.only_tool = function->nonempty_text("name");
    function->refuse_unknown();
    return choice.refuse_unknown();
  }
  const std::string choice = fields.one_of("tool_choice", {"auto", "none", "required"}).value_or("auto");
  if (choice != "required")
    chat.tool_choice =
        choice == "none" || chat.tools.empty() ? client::ToolChoice::unread : client::ToolChoice::automatic;
}

client::Chat read_translated_chat(const Json& translation) {
  Fields fields(translation);
  client::Chat chat = read_chat(fields);
  read_tool_choice(fields, chat);
  chat.separate_thinking = true;
  return chat;
}

}  // namespace troupe::http
