#pragma once

#include "runtime/grammar/automaton.h"

namespace troupe::grammar {

// JavaScript and Python differ on what \d, \w, \s and the dot hold beyond ASCII.
enum class Reading {
  narrow,  // texts that both would match
  wide,    // all that either might
};

// These refuse, by name, what an automaton can't do, such as a back-reference.
Automaton whole_match(std::string_view pattern);
// As in JSON Schema, a match anywhere in the text will do.
Automaton any_match(std::string_view pattern, Reading reading = Reading::narrow);

}  // namespace troupe::grammar
