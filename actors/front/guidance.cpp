#include "actors/front/guidance.h"

#include "runtime/calls/scanner.h"
#include "runtime/common/sha256.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/request/vocabulary.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

constexpr size_t kMaxVocabularyBytes = 8 << 20;

static_assert(static_cast<int>(client::ConstraintKind::structural_tag) ==
                  static_cast<int>(grammar::Content::Kind::structural_tag),
              "the two list the same kinds");

// A template that doesn't show calls may still belong to a model that has a token for them.
const CallForm& call_form_of(const ModelText& text) {
  for (const CallForm& form : kCallForms) {
    if (text.template_mentions(form.sign)) return form;
  }
  for (const CallForm& form : kCallForms) {
    if (text.has_token(std::string(form.sign)) && marks_calls(form.sign)) return form;
  }
  return *find_call_form("hermes");
}

grammar::Thinking thinking_of(const ModelText& text, const client::Chat& chat, const Json& variables,
                              std::string_view prompt) {
  const auto* form = std::ranges::find_if(
      kThinkingForms, [&](const ThinkingForm& each) { return text.template_mentions(each.sign); });
  if (form == std::end(kThinkingForms)) return {};
  prompt = prompt.substr(0, prompt.find_last_not_of(kBlanks) + 1);
  const bool begun = prompt.ends_with(form->open);
  const bool switched_off = variables.value("enable_thinking", Json()) == false && form != harmony::kThinking;
  if (!begun && (prompt.ends_with(form->close) || switched_off || !chat.add_generation_prompt)) return {};
  return {form, begun, chat.max_thinking_tokens};
}

std::vector<std::string> ignored_by_template(const ModelText& text, const Json& tools, const Json& variables,
                                             std::string_view prompt) {
  std::vector<std::string> warnings;
  if (!tools.empty()) {
    const Json& function = tools[0].contains("function") ? tools[0]["function"] : tools[0];
    const Json name = function.contains("name") ? function["name"] : Json();
    if (!text.template_mentions("tools") ||
        (name.is_string() && unicode::find(prompt, name.get<std::string>()) == std::string_view::npos))
      warnings.emplace_back("the chat template ignores tools, so the model was not told of them");
  }
  const bool wants_thinking = variables.value("enable_thinking", Json()) == true;
  const bool has_switch = text.template_mentions("enable_thinking");
  if (variables.contains("reasoning_effort") && !text.template_mentions("reasoning_effort")) {
    if (wants_thinking || !has_switch)
      warnings.emplace_back(
          has_switch ? "the chat template has no levels of reasoning_effort; it only switches thinking on"
                     : "the chat template ignores reasoning_effort");
  } else if (variables.contains("enable_thinking") && !variables.contains("reasoning_effort") &&
             !has_switch) {
    warnings.emplace_back("the chat template ignores enable_thinking");
  }

  return warnings;
}

}  // namespace

Guidance guidance_for(const ModelText& text, const std::optional<client::Chat>& chat,
                      std::string_view rendered, const std::optional<client::Constraint>& constraint) {
  Guidance guidance;
  grammar::AnswerShape shape;
  if (constraint) {
    shape.content = {static_cast<grammar::Content::Kind>(constraint->kind),
                     constraint->text,
                     constraint->choices,
                     {constraint->fixed_whitespace, constraint->whitespace_pattern},
                     constraint->field};
  }
  if (chat) {
    Json tools = chat->tools.empty() ? Json::array() : parse_json(chat->tools, "tools");
    const Json variables = chat->template_kwargs.empty()
                               ? Json::object()
                               : parse_json(chat->template_kwargs, "chat_template_kwargs");
    if (!tools.is_array()) tools = Json::array();
    client::Start& start = guidance.start;
    start.warnings = ignored_by_template(text, tools, variables, rendered);
    guidance.shows_calls = chat->tool_choice != client::ToolChoice::unread && !tools.empty();
    guidance.shows_thinking = chat->separate_thinking;
    if (guidance.shows_calls) {
      shape.calls = {&call_form_of(text), std::move(tools), chat->tool_choice == client::ToolChoice::required,
                     chat->only_tool, chat->parallel_calls};
      start.call_form = shape.calls.form->name;
      start.calls_are_bound = grammar::binds_calls(shape);
    } else if (chat->tool_choice == client::ToolChoice::required) {
      throw Error(ErrorKind::invalid, "tool_choice needs tools", "tool_choice");
    }
    shape.has_headers = (guidance.shows_calls || guidance.shows_thinking) && chat->add_generation_prompt &&
                        text.template_mentions(harmony::kChannel);
    if (guidance.shows_thinking || shape.has_headers)
      shape.thinking = thinking_of(text, *chat, variables, rendered);
    if (shape.thinking.begun) start.open_thinking = shape.thinking.form->close;
  }
  guidance.grammar = grammar::answer_grammar(shape);
  return guidance;
}

std::string packed_vocabulary(const ModelText& text) {
  std::string packed;
  for (client::TokenId id = 0; id < text.vocabulary_size(); ++id) {
    const std::string_view bytes = text.token_bytes(id);
    pack_token(packed, !text.is_special(id) || marks_calls(bytes) || marks_thinking(bytes) ? bytes : "");
    if (packed.size() > kMaxVocabularyBytes)
      refuse("a grammar can't be enforced over a vocabulary of more than {} bytes", kMaxVocabularyBytes);
  }
  return packed;
}

std::string VocabularyHashes::of(const ModelText& text) {
  const std::shared_ptr<const void> tokenizer = text.tokenizer_identity();
  std::unique_lock lock(mutex_);
  if (const auto known = hashes_.find(tokenizer); known != hashes_.end()) return known->second;
  lock.unlock();
  const std::string hash = sha256_hex(packed_vocabulary(text));
  lock.lock();
  std::erase_if(hashes_, [](const auto& each) { return each.first.expired(); });
  return hashes_[tokenizer] = hash;
}

}  // namespace troupe
