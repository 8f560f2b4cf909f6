#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace troupe {

std::string to_base64(std::string_view bytes);
// Nothing if the text is malformed.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace troupe
