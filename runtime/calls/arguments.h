#pragma once
// These turn a call's arguments into compact JSON, and return whether they have read a whole and valid value.
// What they write for an unfinished text stays valid however it goes on, so it can be streamed.

#include <map>
#include <string>

#include "runtime/calls/scanner.h"

namespace troupe {

// The parameters that are bare text in XML, and whether each may also be null.
using TextParameters = std::map<std::string, bool>;

bool read_json(Scanner& text, std::string& json);
bool read_gemma(Scanner& text, std::string& json);
bool read_xml(Scanner& text, const TextParameters& texts, std::string& json);

}  // namespace troupe
