#include "runtime/text/chat_template.h"

#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/text/text_config.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

// Marks where the last message ends. The space after it shows whether the template trims messages.
constexpr std::string_view kEndMark = "TROUPE_END_OF_LAST_MESSAGE";

[[noreturn]] void refuse_field(const std::string& field, const std::string& cause) {
  throw Error(ErrorKind::invalid, cause, field);
}

// Drops null fields, which templates would take for values. Gives the reasoning both of the names by which
// templates know it.
void tidy_message(Json& message) {
  if (!message.is_object()) refuse_field("messages", "each message must be an object");
  Json::object_t fields;
  for (auto& [name, value] : message.get_ref<Json::object_t&>()) {
    if (!value.is_null()) fields.emplace_back(name, std::move(value));
  }
  message = std::move(fields);
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(name)) continue;
    const Json reasoning = message[name];
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    message["reasoning_content"] = reasoning;
    break;
  }
}

void mark_end(Json& message) {
  Json* text = &message["content"];
  if (text->is_array()) {
    for (Json& part : message["content"]) {
      if (part.contains("text")) text = &part["text"];
    }
  }
  if (!text->is_string()) refuse_field("continue_final_message", "the last message has no text to continue");
  text->get_ref<std::string&>().append(kEndMark).append(" ");
}

std::string cut_at_mark(std::string_view prompt) {
  const size_t mark = prompt.rfind(kEndMark);
  if (mark == std::string_view::npos) {
    refuse_field("continue_final_message", "the chat template leaves out the last message");
  }
  const bool trims = !prompt.substr(mark + kEndMark.size()).starts_with(' ');
  return std::string(trims ? unicode::trim_end(prompt.substr(0, mark), unicode::is_space)
                           : prompt.substr(0, mark));
}

Json template_variables(const Chat& chat, const std::map<std::string, std::string>& named_tokens) {
  Json variables = chat.kwargs.empty() ? Json::object() : parse_json(chat.kwargs, "chat_template_kwargs");
  if (!variables.is_object()) refuse_field("chat_template_kwargs", "chat_template_kwargs must be an object");
  for (const auto& [name, token] : named_tokens) variables.emplace(name, Json(token));
  variables.emplace("documents", nullptr);
  variables["tools"] = chat.tools.empty() ? Json() : parse_json(chat.tools, "tools");
  variables["add_generation_prompt"] = chat.add_generation_prompt && !chat.continue_final_message;

  Json messages = parse_json(chat.messages, "messages");
  if (!messages.is_array() || messages.empty())
    refuse_field("messages", "messages must list at least one message");
  for (Json& message : messages) tidy_message(message);
  if (chat.continue_final_message) mark_end(messages.back());
  variables["messages"] = std::move(messages);
  return variables;
}

}  // namespace

ChatTemplate::ChatTemplate(const std::map<std::string, std::string>& sources,
                           std::map<std::string, std::string> named_tokens)
    : named_tokens_(std::move(named_tokens)) {
  for (const auto& source : sources) {
    reading_file("the chat template",
                 [&] { templates_.emplace(source.first, jinja::Template(source.second)); });
  }
}

std::string ChatTemplate::render(const Chat& chat) const {
  const auto chosen =
      templates_.find(!chat.tools.empty() && templates_.contains("tool_use") ? "tool_use" : "default");
  if (chosen == templates_.end()) {
    refuse_field("messages",
                 "the model has no chat template; send a plain prompt, or add a chat_template.jinja");
  }
  const Json variables = template_variables(chat, named_tokens_);
  std::string prompt;
  try {
    prompt = chosen->second.render(variables);
  } catch (const Error& error) {
    refuse_field("messages", fmt::format("the chat template: {}", error.what()));
  }
  return chat.continue_final_message ? cut_at_mark(prompt) : prompt;
}

std::string ChatTemplate::text_after_answer() const {
  const Json messages = {{{"role", "user"}, {"content", "Hello"}},
                         {{"role", "assistant"}, {"content", kEndMark}}};
  try {
    const std::string prompt = render({.messages = messages.dump(), .add_generation_prompt = false});
    const size_t mark = prompt.rfind(kEndMark);
    return mark == std::string::npos ? "" : prompt.substr(mark + kEndMark.size());
  } catch (const Error&) {
    return {};
  }
}

}  // namespace troupe
