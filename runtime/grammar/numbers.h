#pragma once

#include "runtime/grammar/automaton.h"

namespace troupe::grammar {

// A long double holds every 64-bit integer and every double.
struct NumberBound {
  long double value = 0;
  bool exclusive = false;
  auto operator<=>(const NumberBound&) const = default;
};

struct NumberRange {
  std::optional<NumberBound> lower;
  std::optional<NumberBound> upper;
  bool whole = false;
  int multiple_of = 1;  // of a whole number
  auto operator<=>(const NumberRange&) const = default;
};

// Those of the range's numbers that are at least zero, or below it, written with no exponent.
Automaton number_texts(const NumberRange& range, bool negative);

}  // namespace troupe::grammar
