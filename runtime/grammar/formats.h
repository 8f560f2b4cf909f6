#pragma once

#include "runtime/grammar/automaton.h"

namespace troupe::grammar {

// Texts in the format, though not all the rare ones. Nothing for a name that JSON Schema doesn't define,
// which is a mere label.
std::optional<Automaton> format_texts(const std::string& name);

}  // namespace troupe::grammar
