#pragma once

#include "runtime/text/jinja/syntax.h"

namespace troupe::jinja {

// Runs a parsed template. A Budget must be alive.
std::string render_body(const Body& body, const Entries& variables);

}  // namespace troupe::jinja
