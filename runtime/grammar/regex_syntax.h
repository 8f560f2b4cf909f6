#pragma once

#include "runtime/grammar/regex.h"

namespace troupe::grammar {

struct RegexNode {
  enum class Kind { characters, sequence, choice, repeat, start, end };
  Kind kind = Kind::sequence;
  Characters set;
  std::vector<RegexNode> parts;
  int least = 0;
  std::optional<int> most;
};

struct Regex {
  RegexNode body;
  std::vector<std::pair<bool, RegexNode>> lookaheads;  // at the text's start: whether each must match
};

Regex parse_regex(std::string_view pattern, Reading reading);

}  // namespace troupe::grammar
