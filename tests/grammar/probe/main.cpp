// grammar_probe MODEL_FOLDER: tries grammars with no model. It answers each line of JSON with one line.
//
// In: `schema` or `regex`; `form`, to make the schema a tool's; `texts` to offer; a count of `samples` to
// draw. Out: `refusal`; or whether each text is `accepted`, the `samples` that ended, and the times.

#include <iostream>
#include <random>

#include "runtime/calls/answer_reader.h"
#include "runtime/common/error.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/grammar/schema_grammar.h"
#include "runtime/guide/matcher.h"
#include "runtime/text/model_text.h"

namespace troupe {
namespace {

constexpr int kMaxSampledTokens = 400;

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

class Probe {
 public:
  explicit Probe(const char* folder) : text_(read_text_files(folder)) {
    for (int id = 0; id < text_.vocabulary_size(); ++id)
      tokens_.emplace_back(text_.is_special(id) ? "" : text_.token_bytes(id));
    tokens_.insert(tokens_.end(),
                   {std::string(kGemmaQuote), std::string(kParameterEnd), "\n</parameter>", "</function>"});
    for (int id = 0; id < std::ssize(tokens_); ++id) {
      if (tokens_[id].find_first_of("\"]}<") != std::string::npos) closers_.push_back(id);
    }
    compiler_ = make_grammar_compiler(tokens_);
  }

  Json run(const Json& order) try {
    const auto start = Clock::now();
    const CallForm* form = find_call_form(order.value("form", ""));
    grammar::AnswerShape shape;
    if (form) {
      const Json function = {{"name", "f"}, {"parameters", order["schema"]}};
      shape.calls = {form, Json::array({{{"function", function}}}), true, "f"};
    } else if (order.contains("regex")) {
      shape.content = {.kind = grammar::Content::Kind::regex, .text = order["regex"], .field = "regex"};
    } else {
      shape.content = {.text = order["schema"].dump(), .field = "schema"};
    }
    const auto compiled = compiler_->compile(grammar::answer_grammar(shape));
    compiled->start()->next_mask();
    Json result = {{"first_mask_ms", milliseconds_since(start)},
                   {"accepted", Json::array()},
                   {"samples", Json::array()}};
    mask_ms_.clear();
    for (const Json& text : order.value("texts", Json::array()))
      result["accepted"].push_back(accepts(*compiled, text));
    result["mask_ms"] = mask_ms_;
    for (int i = 0; i < order.value("samples", 0); ++i) {
      if (const auto text = sample(*compiled))
        result["samples"].push_back(form ? arguments_in(*text, order["schema"]) : *text);
    }
    return result;
  } catch (const Error& error) {
    return {{"refusal", error.what()}};
  }

 private:
  static bool allows(const std::vector<kernels::MaskWord>& mask, int token) {
    return (mask[token / 32] >> token % 32 & 1) != 0;
  }

  bool accepts(const CompiledGrammar& compiled, const std::string& text) {
    const auto matcher = compiled.start();
    for (const int token : text_.encode(text, false)) {
      const auto start = Clock::now();
      if (!allows(matcher->next_mask(), token)) return false;
      if (!matcher->accept(token))
        throw std::logic_error("the mask allowed what the grammar doesn't: " + text);
      mask_ms_.push_back(milliseconds_since(start));
    }
    return matcher->is_complete();
  }

  // It favours the tokens that close something, or few answers would end.
  std::optional<std::string> sample(const CompiledGrammar& compiled) {
    const auto matcher = compiled.start();
    std::string text;
    for (int length = 0; length < kMaxSampledTokens; ++length) {
      const auto& mask = matcher->next_mask();
      std::vector<int> choices;
      if (random_() % 3 == 0)
        std::ranges::copy_if(closers_, back_inserter(choices), [&](int id) { return allows(mask, id); });
      for (int id = choices.empty() ? 0 : std::ssize(tokens_); id < std::ssize(tokens_); ++id) {
        if (allows(mask, id)) choices.push_back(id);
      }
      if (matcher->is_complete() && (choices.empty() || random_() % 4 == 0)) return text;
      if (choices.empty()) throw std::logic_error("a dead end after: " + text);
      const int token = choices[random_() % choices.size()];
      if (!matcher->accept(token))
        throw std::logic_error("the mask allowed what the grammar doesn't: " + text + tokens_[token]);
      text += tokens_[token];
    }
    return std::nullopt;
  }

  static std::string arguments_in(const std::string& answer, const Json& schema) {
    const TextParameters texts = grammar::text_parameters(schema);
    AnswerReader reader(
        {.calls = true,
         .is_tool = [](const std::string&) { return true; },
         .text_parameters = [&](const std::string&) -> const TextParameters& { return texts; }});
    const std::vector<AnswerPart> parts = reader.feed(answer, true);
    if (parts.size() != 2 || parts[0] != AnswerPart{AnswerPart::Kind::call, "f"})
      throw std::logic_error("not one call: " + answer);
    return parts[1].text;
  }

  ModelText text_;
  std::vector<std::string> tokens_;
  std::vector<int> closers_;
  std::unique_ptr<GrammarCompiler> compiler_;
  std::vector<double> mask_ms_;
  std::mt19937 random_;
};

}  // namespace
}  // namespace troupe

int main(int count, char** words) {
  if (count != 2) return 2;
  troupe::Probe probe(words[1]);
  for (std::string line; std::getline(std::cin, line);) {
    troupe::Json result;
    try {
      result = probe.run(troupe::Json::parse(line));
    } catch (const std::logic_error& error) {
      result = {{"fault", error.what()}};
    }
    std::cout << result.dump(-1, ' ', false, troupe::Json::error_handler_t::replace) << std::endl;
  }
}
