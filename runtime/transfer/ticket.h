#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace troupe {

// The right to fetch one payload once. UCX authenticates nobody, so a ticket must travel over TLS.
struct Ticket {
  std::string host;
  int port = 0;
  std::string secret;
  uint64_t bytes = 0;
  std::optional<uint64_t> checksum;  // absent if the payload carries its own
};

}  // namespace troupe
