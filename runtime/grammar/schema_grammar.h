#pragma once

#include "runtime/calls/arguments.h"
#include "runtime/grammar/spelling.h"

namespace troupe::grammar {

// A grammar whose every text fits the schema. It may leave out some that would fit too: docs/agents.md lists
// them. Refuses, by its keyword, what it can't enforce. Arguments of a tool must be an object.
std::string schema_grammar(const Json& schema, Notation notation, const Whitespace& whitespace,
                           bool arguments = false);

// The parameters that a call in XML writes as bare text, on which its grammar and its reader must agree. It
// takes a few milliseconds at most, and finds none in a schema that is malformed or would take longer.
TextParameters text_parameters(const Json& schema);

}  // namespace troupe::grammar
