#pragma once

#include <string>
#include <string_view>

namespace troupe {

// For keywords, which are ASCII. Other bytes stay as they are.
inline std::string ascii_lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

}  // namespace troupe
