#include "cluster/http/routes/chat_answers.h"

#include <fmt/core.h>

#include "runtime/common/sha256.h"
#include "runtime/grammar/schema_grammar.h"

namespace troupe::http {

ChatAnswers::ChatAnswers(const Call& call, const client::Request& request, bool streams)
    : in_json_(request.constraint && (request.constraint->kind == client::ConstraintKind::json_schema ||
                                      request.constraint->kind == client::ConstraintKind::json_object)),
      streams_(streams),
      unique_(
          sha256_hex(fmt::format("{}{}", call.id(), call.began().time_since_epoch().count())).substr(0, 16)) {
  const client::Chat& chat = request.prompt.chat.value();
  separates_thinking_ = chat.separate_thinking;
  several_calls_ = chat.parallel_calls;
  if (chat.tool_choice == client::ToolChoice::unread || chat.tools.empty()) return;
  for (Json& tool : parse_json(chat.tools, "tools")) {
    Json& function = tool["function"];
    const auto name = function["name"].get<std::string>();
    schemas_.try_emplace(name, std::move(function["parameters"]));
  }
}

AnswerReader::Options ChatAnswers::options_for(const client::Start& start) {
  return {.thinking = separates_thinking_,
          .open_thinking = start.open_thinking,
          .calls = !schemas_.empty(),
          .only_form = start.calls_are_bound || in_json_ ? find_call_form(start.call_form) : nullptr,
          .calls_lead = in_json_,
          .is_tool = [this](const std::string& name) { return schemas_.contains(name); },
          .text_parameters = std::bind_front(&ChatAnswers::text_parameters, this),
          .streams = streams_};
}

const TextParameters& ChatAnswers::text_parameters(const std::string& tool) {
  static const TextParameters kNone;
  const auto schema = schemas_.find(tool);
  if (schema == schemas_.end()) return kNone;
  const auto [known, is_new] = text_parameters_.try_emplace(tool);
  if (is_new) known->second = grammar::text_parameters(schema->second);
  return known->second;
}

std::vector<AnswerPart> ChatAnswers::read(const Choice& choice, const std::vector<client::Token>& tokens,
                                          bool last) {
  if (!answers_.contains(choice.index))
    answers_.emplace(choice.index, Answer{AnswerReader(options_for(choice.start))});
  Answer& answer = answers_.at(choice.index);
  std::vector<AnswerPart> parts;
  const auto feed = [&](std::string_view text, bool ends) {
    for (const AnswerPart& part : answer.reader.feed(text, ends)) {
      using Kind = AnswerPart::Kind;
      if (part.kind == Kind::call) answer.drops_call = answer.calls > 0 && !several_calls_;
      if (answer.drops_call && (part.kind == Kind::call || part.kind == Kind::arguments)) continue;
      answer.calls += part.kind == Kind::call;
      const bool goes_on = !parts.empty() && parts.back().kind == part.kind && part.kind != Kind::call;
      if (!goes_on) parts.push_back({part.kind});
      parts.back().text += part.text;
    }
  };
  for (const client::Token& token : tokens) {
    answer.thinking_tokens += answer.reader.is_thinking();
    feed(token.delta, false);
  }
  if (last) feed("", true);
  return parts;
}

std::string ChatAnswers::call_id(const Choice& choice, int call, std::string_view prefix) const {
  const std::string id = fmt::format("{}{}_{}_{}", prefix, unique_, choice.index, call);
  // Mistral's templates refuse any but nine letters or digits when the call is sent back.
  return choice.start.call_form.starts_with("mistral") ? sha256_hex(id).substr(0, 9) : id;
}

}  // namespace troupe::http
