#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace troupe {

using Sha256 = std::array<uint8_t, 32>;

Sha256 sha256(std::string_view bytes);
// In 64 lower-case hexadecimal digits.
std::string sha256_hex(std::string_view bytes);

}  // namespace troupe
