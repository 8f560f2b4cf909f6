#include "runtime/common/printable.h"

#include <fmt/format.h>

#include <algorithm>

namespace troupe {

std::string printable(std::string_view text) {
  std::string shown = fmt::format("{:.300}", text);
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return shown;
}

}  // namespace troupe
