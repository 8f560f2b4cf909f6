#include "runtime/grammar/ebnf.h"

#include <fmt/format.h>

#include "runtime/common/error.h"

namespace troupe::grammar {
namespace {

std::string class_member(char32_t character) {
  const auto code = static_cast<uint32_t>(character);
  if (code < 0x80 && std::isalnum(static_cast<int>(code))) return {static_cast<char>(code)};
  return code > 0xFFFF ? fmt::format("\\U{:08x}", code) : fmt::format("\\u{:04x}", code);
}

// Each way to write one of the characters.
std::vector<std::string> spellings(const Characters& set, bool escaped) {
  constexpr std::string_view kSpecial = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  const Characters plain =
      without(set, escaped ? Characters{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}} : Characters{{0, 0}});
  Characters letters;
  for (size_t i = 0; i < kSpecial.size() && escaped; ++i) {
    const char32_t letter = static_cast<unsigned char>(kLetters[i]);
    if (holds(set, kSpecial[i])) letters.push_back({letter, letter});
  }
  std::vector<std::string> ways;
  if (!plain.empty()) ways.push_back(character_class(plain));
  if (!letters.empty()) ways.push_back(literal("\\") + ' ' + character_class(sorted(letters)));
  return ways;
}

}  // namespace

std::string literal(std::string_view text) {
  spend(std::ssize(text));
  std::string quoted = "\"";
  for (const char byte : text) {
    if (byte == 0) refuse("a NUL character can't be part of a grammar");
    if (byte == '"' || byte == '\\') quoted += '\\';
    quoted += static_cast<unsigned char>(byte) < ' ' ? class_member(byte) : std::string(1, byte);
  }
  return quoted + '"';
}

// XGrammar is fastest on a negated class, but reads one right only if it names nothing beyond ASCII.
std::string character_class(const Characters& set) {
  // The matcher itself keeps surrogates out.
  const Characters outside = without(complement(set), {{0xD800, 0xDFFF}});
  const bool negated = !outside.empty() && outside.back().last < 0x80;
  std::string text = negated ? "[^" : "[";
  for (const Range& range : negated ? outside : set) {
    spend(20);
    text += class_member(range.first);
    if (range.last > range.first) text += '-' + class_member(range.last);
  }
  return text + ']';
}

Term Rules::any_of(const std::vector<std::string>& alternatives) {
  if (alternatives.empty()) return std::nullopt;
  return add(fmt::to_string(fmt::join(alternatives, " | ")));
}

std::string Rules::add(const std::string& body) {
  spend(20 + std::ssize(body) / 4);
  const auto [place, is_new] = names_.try_emplace(body);
  if (is_new) define(place->second = reserve(), body);
  return place->second;
}

void Rules::define(const std::string& name, std::string_view body) {
  spend(50 + 4 * std::ssize(body));
  text_ += fmt::format("{} ::= {}\n", name, body);
  if (text_.size() > kMaxGrammarBytes) refuse("its grammar would have over {} bytes", kMaxGrammarBytes);
}

// The last states go first, so that most targets are known, and states with the same future share a rule.
Term Rules::texts(const Automaton& automaton, const std::string& close, bool escaped) {
  Characters unwritable = escaped ? Characters{{0, 7}, {0x0B, 0x0B}, {0x0E, 0x1F}} : Characters{{0, 0}};
  unwritable.push_back({0xD800, 0xDFFF});
  const Automaton writable = automaton & Automaton::any_of(complement(unwritable));
  if (writable.empty()) return std::nullopt;
  std::vector<std::string> names(writable.states().size());
  for (size_t number = names.size(); number-- > 0;) {
    const Automaton::State& state = writable.states()[number];
    std::map<int, Characters> sets;
    for (const auto& [range, target] : state.edges) {
      if (names[target].empty()) names[target] = reserve();
      sets[target].push_back(range);
    }
    std::map<std::string, Characters> by_rule;
    for (const auto& [target, set] : sets) std::ranges::copy(set, std::back_inserter(by_rule[names[target]]));
    std::vector<std::string> alternatives;
    if (state.accepts) alternatives.push_back(literal(close));
    for (const auto& [rule, set] : by_rule) {
      for (const std::string& way : spellings(sorted(set), escaped))
        alternatives.push_back(fmt::format("{} {}", way, rule));
    }
    const std::string body = fmt::to_string(fmt::join(alternatives, " | "));
    if (names[number].empty()) {
      names[number] = add(body);
    } else {
      define(names[number], body);
    }
  }
  return names[0];
}

}  // namespace troupe::grammar
