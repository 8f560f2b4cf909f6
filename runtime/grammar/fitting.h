#pragma once
// What enum and oneOf need to know: which values fit a schema, and which schemas no value shares.

#include "runtime/grammar/schema.h"

namespace troupe::grammar {

// With `formats` false, a format is taken as met, since we know only some of its texts.
bool fits(Schema& document, const Json& value, const Conjunction& schema, bool formats = true);

// True only if no value that we would write for `schema` fits `rival`.
bool rules_out(Schema& document, const Conjunction& schema, const Conjunction& rival);

}  // namespace troupe::grammar
