#include "runtime/grammar/spelling.h"

#include <fmt/format.h>

#include "runtime/common/error.h"
#include "runtime/grammar/regex.h"

namespace troupe::grammar {
namespace {

// A string with a pattern has a rule for each state and length. So a long maxLength is lowered to what makes
// kRulesOfOneText rules, but not below kUsableLength.
constexpr int kUsableLength = 256;
constexpr int kRulesOfOneText = 4096;
constexpr int kMaxRuns = 256;
constexpr int kShortestRun = 20;

constexpr const char* kPlainCharacter = R"([^\u0000-\u001f"\\])";

const std::string kTextEnd = fmt::format("\n{}", kParameterEnd);

// What a key may have where it is not quoted.
const Characters kBareKey = {
    {'$', '$'}, {'-', '.'}, {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0x80, kLastCharacter}};

bool is_bare_key(const std::string& name) {
  return !name.empty() && Automaton::any_of(kBareKey).accepts(name);
}

// Nothing if the notation can't express it.
Term written(const Json& value, Style style) {
  spend(10);
  if (value.is_string() && style != Style::json) {
    const auto& text = value.get_ref<const std::string&>();
    if (text.find(style == Style::gemma ? kGemmaQuote : kParameterEnd) != std::string::npos)
      return std::nullopt;
    return style == Style::gemma ? fmt::format("{0}{1}{0}", kGemmaQuote, text) : text;
  }
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& item : value.items()) {
    const Term inner = written(item.value(), style);
    if (!inner || (style == Style::gemma && value.is_object() && !is_bare_key(item.key())))
      return std::nullopt;
    const std::string key = style == Style::gemma ? item.key() + ':' : Json(item.key()).dump() + ": ";
    items.push_back(value.is_object() ? key + *inner : *inner);
  }
  const std::string inside = fmt::to_string(fmt::join(items, style == Style::gemma ? "," : ", "));
  return value.is_object() ? '{' + inside + '}' : '[' + inside + ']';
}

}  // namespace

Speller::Speller(Rules& rules, const Whitespace& whitespace)
    : rules_(rules), comma_(R"(", " )"), colon_(R"(": " )") {
  if (whitespace.fixed) return;
  if (whitespace.pattern.empty()) {
    // The look-ahead spares XGrammar from trying, at each step, every token that begins with a space.
    gap_ = rules.add(R"("" | " " | "\n" [ \t]{0,24} (=["0-9tfn{}\u005b\u005d\u002d]))") + ' ';
    colon_ = R"(":" " "? )";
  } else {
    const Term gap = rules.texts(whole_match(whitespace.pattern) & whole_match("[ \t\r\n]*"));
    if (!gap) refuse("whitespace_pattern matches none of JSON's white space");
    gap_ = *gap + ' ';
    colon_ = R"(":" )" + gap_;
  }
  comma_ = R"("," )" + gap_;
}

Term Speller::constant(const Json& value, Style style) const {
  if (style == Style::parameters)
    refuse("const and enum can't stand for all of a tool's arguments in this model's form");
  const Term text = written(value, style);
  if (!text) return std::nullopt;
  return literal(style == Style::parameter_text ? *text + kTextEnd : *text);
}

Term Speller::number(const NumberRange& range) {
  const auto [known, is_new] = numbers_.try_emplace(range);
  if (!is_new) return known->second;
  std::vector<std::string> alternatives;
  if (!range.lower && !range.upper && range.multiple_of == 1) {
    // The limits on digits keep a model from writing them without end, and keep the number finite.
    alternatives = {R"("-"? ("0" | [1-9] [0-9]{0,18}))"};
    if (!range.whole) alternatives[0] += R"( ("." [0-9]{1,18})? ([eE] [+\u002d]? [0-9] [0-9]?)?)";
  } else {
    for (const bool negative : {false, true}) {
      if (const Term half = rules_.texts(number_texts(range, negative))) alternatives.push_back(*half);
    }
  }
  return known->second = rules_.any_of(alternatives);
}

// A rule for any text, followed by its closing mark.
std::string Speller::free_text(Style style, const std::string& close) {
  if (style != Style::json) {
    const std::string_view mark = style == Style::gemma ? kGemmaQuote : kParameterEnd;
    return rules_.add(fmt::format("TagDispatch(excludes=({}))", literal(mark))) + ' ' + literal(close);
  }
  if (!std::exchange(has_json_text_, true)) {
    // A surrogate comes only in a pair, since many readers refuse a lone one.
    const std::string hex = "[0-9a-fA-F]";
    rules_.define("escape", fmt::format(R"(["\\/bfnrt] | "u" ([0-9a-cA-CefEF] {0} | [dD] [0-7] | )"
                                        R"([dD] [89abAB] {0} {0} "\\u" [dD] [c-fC-F]) {0} {0})",
                                        hex));
    rules_.define("text", R"("\"" | [^\u0000-\u001f"\\] text | "\\" escape text (=[ \n\r\t]* [,:}\u005d]))");
  }
  return "text";
}

Term Speller::text(const std::optional<Automaton>& allowed, int least, std::optional<int> most, Style style) {
  if (most && *most < least) return std::nullopt;
  const bool json = style == Style::json;
  const std::string quote(json ? "\"" : kGemmaQuote);
  const std::string open = style == Style::parameter_text ? "" : literal(quote) + ' ';
  const std::string close = style == Style::parameter_text ? kTextEnd : quote;
  // Where there are no escapes, a text that is counted or matched has no <, so that it can't hold its end.
  const Characters usable = json ? Characters{{0, kLastCharacter}} : complement({{'<', '<'}});

  if (allowed) {
    spend(4 * allowed->size());
    const auto [known, is_new] = patterned_.try_emplace({*allowed, least, most, style});
    if (!is_new) return known->second;
    Automaton texts = *allowed & Automaton::any_of(usable);
    const int size = std::max<int>(1, std::ssize(texts.states()));
    if (most) most = std::min(*most, std::max({least, kUsableLength, kRulesOfOneText / size}));
    if (least > 0 || most) texts = texts.with_length(least, most);
    const Term body = rules_.texts(texts, close, json);
    return known->second = body ? Term(open + *body) : std::nullopt;
  }
  if (most) return open + counted_text(least, *most, style, close);
  std::string rest = free_text(style, close);
  for (int i = 0; i < least; ++i)
    rest = rules_.add(json ? fmt::format(R"({0} {1} | "\\" escape {1})", kPlainCharacter, rest)
                           : fmt::format(R"([^\u0000<] {})", rest));
  return open + rest;
}

// XGrammar counts quickly only through a run of one negated class, which an escape ends. So a text is one run
// of the whole length, or up to 4 runs of a quarter of it, or 16 of a sixteenth, and so on.
std::string Speller::counted_text(int least, int most, Style style, const std::string& close) {
  const std::string character = style == Style::json    ? kPlainCharacter
                                : style == Style::gemma ? R"([^\u0000<])"
                                                        : R"([^\u0000\n<])";
  const std::string between = style == Style::json ? R"("\\" ["\\bfnrt])" : R"("\n")";
  std::vector<std::string> ways = {fmt::format("{}{{{},{}}} {}", character, least, most, literal(close))};
  for (int runs = 4; style != Style::gemma && runs <= kMaxRuns && most / runs > std::max(least, kShortestRun);
       runs *= 4) {
    const auto run = [&](int shortest) {
      return fmt::format("{}{{{},{}}} ", character, shortest, most / runs - 1);
    };
    const std::string last = run(0) + literal(close);
    std::string rest = rules_.add(last);
    for (int i = 2; i < runs; ++i)
      rest = rules_.add(fmt::format("{} | {}{} {}", last, run(0), between, rest));
    ways.push_back(fmt::format("{}{} {}", run(least), between, rest));
  }
  return rules_.add(fmt::to_string(fmt::join(ways, " | ")));
}

Term Speller::key(const std::string& name, Style style) const {
  if (style == Style::json) return literal(Json(name).dump()) + ' ' + colon_;
  if (!is_bare_key(name))
    refuse("the name {:.100} can't be written in this model's form", Json(name).dump(-1, ' ', true));
  return literal(style == Style::gemma ? name + ':' : fmt::format("{}{}>\n", kParameterBegin, name)) + ' ';
}

Term Speller::key(const std::optional<Automaton>& allowed, Style style) {
  if (style == Style::json) {
    const Term name = text(allowed, 0, std::nullopt, style);
    return name ? Term(*name + ' ' + colon_) : std::nullopt;
  }
  const Automaton bare = Automaton::any_of(kBareKey).with_length(1, std::nullopt);
  const Term name = rules_.texts(allowed ? *allowed & bare : bare, style == Style::gemma ? ":" : ">\n");
  if (!name) return std::nullopt;
  return fmt::format("{} {} ", literal(style == Style::gemma ? "" : kParameterBegin), *name);
}

std::string Speller::comma(Style style) const {
  return style == Style::json ? comma_ : style == Style::gemma ? R"("," )" : "";
}

}  // namespace troupe::grammar
