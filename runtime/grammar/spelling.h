#pragma once
// How single values and their punctuation are written, in JSON and in the models' notations for arguments.

#include "runtime/calls/forms.h"
#include "runtime/common/json.h"
#include "runtime/grammar/ebnf.h"
#include "runtime/grammar/numbers.h"

namespace troupe::grammar {

// The white space between JSON's tokens. By default: none, a space, or a line break and its indent.
struct Whitespace {
  bool fixed = false;   // one space after each comma and colon, and no other
  std::string pattern;  // if not empty, what may stand in each gap
};

enum class Style {
  json,
  gemma,
  parameters,      // XML's list of them, which stands for an object
  parameter_text,  // the value of one that is a text or null; any other is JSON
};

class Speller {
 public:
  Speller(Rules& rules, const Whitespace& whitespace);

  Term constant(const Json& value, Style style) const;
  Term number(const NumberRange& range);
  // A string, which must be in `allowed` if that is given. In a parameter it includes the closing tag.
  Term text(const std::optional<Automaton>& allowed, int least, std::optional<int> most, Style style);

  // A key, and what stands between it and its value.
  Term key(const std::string& name, Style style) const;
  Term key(const std::optional<Automaton>& allowed, Style style);
  std::string gap(Style style) const { return style == Style::json ? gap_ : ""; }
  std::string comma(Style style) const;

 private:
  std::string free_text(Style style, const std::string& close);
  std::string counted_text(int least, int most, Style style, const std::string& close);

  Rules& rules_;
  std::string gap_;  // each of these ends with a space, or is empty
  std::string comma_;
  std::string colon_;
  std::map<NumberRange, Term> numbers_;
  std::map<std::tuple<Automaton, int, std::optional<int>, Style>, Term> patterned_;
  bool has_json_text_ = false;
};

}  // namespace troupe::grammar
