#pragma once

#include <functional>
#include <vector>

#include "runtime/calls/arguments.h"
#include "runtime/calls/forms.h"

namespace troupe {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object, or its start
};

using FindTextParameters = std::function<const TextParameters&(const std::string& tool)>;

// Reads one call, or one list of them, and returns whether that is whole and valid. Each joins `calls` once
// its name is known and its arguments have begun, and from then on it only grows.
bool parse_calls(const CallForm& form, Scanner& text, const FindTextParameters& texts,
                 std::vector<ToolCall>& calls);

}  // namespace troupe
