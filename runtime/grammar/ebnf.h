#pragma once
// Writes grammars in XGrammar's EBNF.

#include <string>
#include <unordered_map>

#include "runtime/grammar/automaton.h"

namespace troupe::grammar {

inline constexpr size_t kMaxGrammarBytes = 2 << 20;

// A rule's name or any other sequence, or nothing if no text fits.
using Term = std::optional<std::string>;

std::string literal(std::string_view text);
std::string character_class(const Characters& set);

class Rules {
 public:
  // A rule with these alternatives. Equal rules are one.
  Term any_of(const std::vector<std::string>& alternatives);
  std::string add(const std::string& body);
  // For a rule that is used before it is known.
  std::string reserve() { return "r" + std::to_string(++count_); }
  void define(const std::string& name, std::string_view body);

  // The automaton's texts, and then `close`. With `escaped` they are written as in a JSON string.
  Term texts(const Automaton& automaton, const std::string& close = {}, bool escaped = false);

  std::string with_root(const std::string& root) const { return "root ::= " + root + '\n' + text_; }

 private:
  int count_ = 0;
  std::unordered_map<std::string, std::string> names_;  // by body
  std::string text_;
};

}  // namespace troupe::grammar
